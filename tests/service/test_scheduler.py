"""A job's way through the scheduler."""

import sqlite3

import pytest

from meshwright.events import Exited, Failed, Finished, Saved, Started
from meshwright_service.scheduler.life_cycle import EXIT_SECONDS
from meshwright_service.scheduler.preparing import MOST_PREPARING
from meshwright_service.store import Order, StateChange
from tests.service.fakes import SCRIPT, FakeCluster, cpu_node, step


def test_a_job_passes_through_each_state_and_gives_its_hosts_back(world):
    gang = world.run("a")
    assert gang.assignment.spec["parallelism"]["mesh"] == {"data": 1, "fsdp": 2, "tensor": 1}
    gang.emit(step(10), Saved(10, "/a/10", 5, [10]))
    gang.finish(10)
    world.settle()
    events = [entry.event for entry in world.store.history("a", 0, 100)]
    states = [event.state for event in events if isinstance(event, StateChange)]
    assert states == ["queued", "starting", "running", "succeeded"]
    assert [event for event in events if event in (step(1), step(10))] == [step(1), step(10)]
    assert world.cluster.gangs == {}


def test_jobs_prepare_on_a_full_cluster_but_only_so_many_at_once(world):
    world.run("a")
    for index in range(MOST_PREPARING + 2):
        world.submit(f"b{index}")
    assert sum(fake.gang.action == "prepare" for fake in world.cluster.gangs.values()) == MOST_PREPARING


def test_a_job_too_large_waits_for_nodes_and_holds_up_no_other(world):
    world.restart(FakeCluster(embedded=False))
    world.queue("a", hosts=4)
    world.queue("b", hosts=2)
    assert [world.state("a"), world.state("b")] == ["queued cluster_too_small", "starting"]
    world.cluster.nodes.append(cpu_node("new", 4))
    assert world.state("a") == "starting"


def test_a_job_fails_if_a_cluster_that_cannot_grow_comes_back_too_small(world):
    world.run("a")
    world.restart(FakeCluster([cpu_node(cpus=1)]))
    assert world.state("a") == "failed cluster_too_small"


def test_bad_input_found_while_preparing_fails_the_job_before_it_takes_a_host(world):
    world.submit("a")
    world.cluster.gang_of("a", "prepare").emit(Failed("bad_input", "data.train: it is empty."), Exited(2))
    assert world.state("a") == "failed bad_input"
    assert (world.store.job("a").reason, world.store.job("a").attempt) == ("data.train: it is empty.", 0)


@pytest.mark.parametrize("code", ["wrong_kernel", "broken_installation"])
def test_a_wrong_kernel_or_installation_fails_a_job_once_even_if_a_peers_error_came_first(world, code):
    gang = world.queue("a")
    gang.emit(Failed("worker_error", "Its peer is gone."), Exited(1), rank=0)
    gang.emit(Failed(code, "This is why."), Exited(1), rank=1)
    assert world.state("a") == f"failed {code}"
    job = world.store.job("a")
    assert (job.attempt, job.recovery.retries, world.cluster.gangs) == (1, 0, {})
    assert job.reason.startswith("Rank 1 on ")
    assert job.reason.endswith(": This is why.")


def test_stop_saves_first_and_stop_now_does_not(world):
    gang = world.run("a")
    world.stop("a")
    assert (world.state("a"), gang.gang.order) == ("stopping", Order.SAVE_AND_STOP)
    world.stop("a", now=True)
    world.stop("a")
    assert gang.gang.order is Order.KILL
    gang.obey_kill()
    assert world.state("a") == "stopped"


def test_a_job_with_nothing_to_save_is_stopped_by_killing_and_a_queued_one_at_once(world):
    gang = world.queue("a")
    world.queue("b")
    world.stop("b")
    world.stop("a")
    assert (world.state("b"), gang.gang.order) == ("stopped", Order.KILL)


def test_a_job_that_reaches_its_last_step_while_stopping_has_succeeded(world):
    gang = world.run("a")
    world.stop("a")
    gang.finish(10)
    assert world.state("a") == "succeeded"


def test_workers_that_finish_and_then_hang_do_not_hold_their_hosts(world):
    gang = world.run("a")
    gang.emit(Finished(10, False), rank=0)
    gang.emit(Finished(10, False), Exited(-6), rank=1)
    world.settle()
    world.now += EXIT_SECONDS + 1
    assert world.state("a") == "succeeded"


def test_a_new_service_adopts_workers_that_are_still_there(world):
    gang = world.run("a")
    gang.emit(step(2))
    world.restart(world.cluster)
    assert (world.state("a"), world.store.job("a").attempt) == ("running", 1)
    assert [row.step for row in world.store.metrics("a", 0, 10)] == [1, 2]


def test_a_new_service_on_a_new_cluster_starts_another_attempt(world):
    world.run("a")
    world.restart(FakeCluster())
    assert (world.state("a"), world.store.job("a").attempt) == ("starting interrupted", 2)


def test_draining_saves_running_jobs_and_starts_none(world):
    gang = world.run("a")
    world.queue("b")
    world.scheduler.draining = True
    world.settle()
    assert gang.gang.order is Order.SAVE_AND_STOP
    gang.finish(4, stopped=True)
    assert (world.state("a"), world.cluster.gangs) == ("restarting interrupted", {})
    world.restart(FakeCluster())
    assert [world.state("a"), world.state("b")] == ["starting interrupted", "queued waiting_for_hosts"]


def test_the_step_that_a_resume_chose_holds_until_an_attempt_has_started_from_it(world):
    world.queue("a", from_step=5)
    world.restart(FakeCluster())
    world.settle()
    gang = world.cluster.gang_of("a", "train")
    assert gang.assignment.from_step == 5
    gang.emit(Started(5))
    world.settle()
    world.restart(FakeCluster())
    world.wait(5)
    assert world.cluster.gang_of("a", "train").assignment.from_step is None


def test_nothing_is_launched_or_lost_when_the_store_cannot_commit(world, monkeypatch):
    def fail(update, is_vital):
        raise sqlite3.OperationalError("database or disk is full")

    world.submit("a")
    world.cluster.gang_of("a", "prepare").prepare()
    monkeypatch.setattr(world.store, "save", fail)
    with pytest.raises(sqlite3.OperationalError):
        world.settle()
    assert world.cluster.gang_of("a", "train") is None
    monkeypatch.undo()
    assert world.state("a") == "starting"


def test_draining_kills_a_script_which_then_waits_to_run_from_the_start(world):
    gang = world.queue("a", sections={"script": SCRIPT})
    gang.emit(Started(0))
    assert world.state("a") == "running"
    world.scheduler.draining = True
    world.settle()
    assert gang.gang.order is Order.KILL
    gang.obey_kill()
    assert world.state("a") == "restarting interrupted"
    assert "runs again from the start" in world.store.job("a").reason
