"""Faults, deadlines, retries and preemption."""

import asyncio
import dataclasses

import pytest

from meshwright.events import Exited, Failed, Output, Progress, Saved, Started
from meshwright.storage import StorageRoot
from meshwright_service.jobs import Operations
from meshwright_service.scheduler import mark_avoided
from meshwright_service.scheduler.avoidance import MEMORY_SECONDS
from meshwright_service.scheduler.life_cycle import EXIT_SECONDS
from meshwright_service.store import Order
from tests.service.fakes import ADMIN, SCRIPT, TOKEN, FakeCluster, cpu_node, step

DEADLINES = {"start_timeout_seconds": 200, "step_timeout_seconds": 50}


def crash(world, name="a", rank=1):
    gang = world.cluster.gang_of(name, "train")
    gang.emit(Exited(-9), rank=rank)
    world.settle()
    gang.obey_kill()
    world.settle()


def on_nodes(world, *names):
    world.restart(FakeCluster([cpu_node(name, 1) for name in names], embedded=False))


@pytest.mark.parametrize(
    ("cause", "state"),
    [
        (Exited(-9), "starting worker_died"),
        (Failed("out_of_memory", "Too big."), "failed out_of_memory"),
        (Failed("user_error", "KeyError."), "failed user_error"),
        (Failed("not_finite", "NaN."), "failed not_finite"),
    ],
)
def test_the_first_cause_is_reported_even_if_its_effect_arrives_first_and_only_faults_are_retried(
    world, cause, state
):
    gang = world.run("a")
    gang.emit(Failed("worker_error", "Connection reset by peer."), rank=0, at=100)
    world.settle()
    assert gang.gang.order is Order.KILL
    gang.emit(cause, rank=1, at=101)
    gang.obey_kill()
    assert world.state("a") == state
    assert world.reason("a").startswith("Rank 1 on host-a: ")


def test_the_ranks_that_we_kill_are_not_blamed_and_their_last_lines_are_kept(world):
    gang = world.run("a", recovery={"max_retries": 0})
    gang.emit(Failed("worker_error", "A bug."), rank=1)
    world.settle()
    gang.emit(Output("Traceback"), rank=1, after_kill=True)
    gang.obey_kill()
    assert world.state("a") == "failed worker_error"
    assert [entry.event.text for entry in world.store.logs("a", 0, 10)] == [
        "Attempt 1 starts on 2 cpu hosts.",
        "A bug.",
        "Traceback",
        "Attempt 1 has ended. Rank 1 on host-a: A bug.",
    ]


def test_retries_back_off_and_run_out_and_a_new_checkpoint_refills_them(world):
    world.run("a", recovery={"max_retries": 2})
    crash(world)
    world.start("a")
    crash(world)
    assert world.state("a") == "restarting worker_died"
    assert world.reason("a").endswith(
        "Retry 2 of 2. The job has no checkpoint yet, so it starts again from step 0 in 2 s."
    )
    world.wait(5)
    world.start("a").emit(Saved(5, "/a/5", 1, [5]))
    crash(world)
    assert "Retry 1 of 2" in world.reason("a")
    assert "step 0" not in world.reason("a")
    for _ in range(2):
        world.start("a", at=2).emit(Saved(5, "/a/5", 1, [5]))  # The same work again is no progress.
        crash(world)
        world.wait(5)
    assert (world.state("a"), world.store.job("a").attempt) == ("failed worker_died", 5)
    assert "recovery.max_retries" in world.reason("a")


@pytest.mark.parametrize(
    ("positions", "seconds", "code", "reason"),
    [
        (
            [("stepping", 12), ("stepping", 10)],
            50,
            "worker_hung",
            "Rank 1 on host-a: It has been stuck at step 10",
        ),
        ([("stepping", 12), ("stepping", 12)], 50, "worker_hung", "Every rank has been stuck at step 12"),
        ([None, ("saving", 12)], 50, "start_timeout", "Rank 0 on host-a: It has not started"),
        ([("stepping", 2), ("stepping", 1)], 200, "worker_hung", "Rank 1 on host-a: It has been stuck"),
        (
            [("evaluating", 9, 1), ("evaluating", 9, 3)],
            200,
            "worker_hung",
            "Rank 0 on host-a: It has been eval",
        ),
        ([("saving", 9), ("saving", 9)], 200, "worker_hung", "Every rank has been saving for over 200 s"),
        ([("compiling", 0), ("compiling", 0)], 200, "start_timeout", "Every rank has been compiling"),
    ],
)
def test_each_stage_has_its_deadline_and_the_rank_that_is_behind_is_named(
    world, positions, seconds, code, reason
):
    gang = world.run("a", recovery=DEADLINES)
    world.wait(seconds - 5, gang, positions)
    assert gang.gang.order is Order.RUN
    world.wait(10, gang, positions)
    gang.obey_kill()
    assert world.state("a") == f"starting {code}"
    assert world.reason("a").startswith(reason)


def test_a_frozen_rank_is_named_though_it_is_not_behind(world):
    gang = world.run("a", recovery=DEADLINES)
    world.wait(5, gang, [("stepping", 10), ("stepping", 12)])
    world.wait(55, gang, [("stepping", 10), None])
    gang.obey_kill()
    assert world.reason("a").startswith("Rank 1 on host-a: It has gone silent")


@pytest.mark.parametrize("stage", ["joining", "stepping"])
def test_a_rank_that_its_peers_gave_up_on_is_the_first_cause(world, stage):
    gang = world.queue("a")
    world.wait(5, gang, [(stage, 0), (stage, 0) if stage == "stepping" else None])
    world.wait(100, gang, [(stage, 0), None])
    gang.emit(Exited(-6), rank=0)
    world.settle()
    gang.obey_kill()
    assert world.reason("a").startswith("Rank 1 on host-a: It has ")


def test_a_job_that_moves_a_script_and_a_job_unwatched_for_long_all_go_on(world):
    world.restart(FakeCluster([cpu_node(cpus=4)]))
    script = world.queue("b", sections={"script": SCRIPT, "recovery": DEADLINES})
    gang = world.run("a", recovery=DEADLINES)
    for number in range(10, 20):
        gang.emit(Progress("stepping", number), rank=1)
        script.emit(Progress("running its script", 0), rank=1)
        script.emit(Progress("running its script", 0))
        world.wait(40, gang, [("stepping", number)])
    world.now += 10_000
    world.restart(world.cluster)
    world.wait(10)
    assert (gang.gang.order, script.gang.order) == (Order.RUN, Order.RUN)


@pytest.mark.parametrize("saves", [True, False])
def test_preemption_costs_no_retry_even_if_the_save_is_cut_short(world, saves):
    gang = world.run("a", recovery={"max_retries": 0})
    gang.emit(Progress("stepping", 4, preempted=True), rank=1)
    world.settle()
    assert gang.gang.order is Order.SAVE_AND_STOP
    gang.finish(5, stopped=True) if saves else crash(world)
    assert world.state("a") == "starting preempted"


def test_a_drain_notice_moves_a_job_through_a_checkpoint(world):
    on_nodes(world, "a", "b", "c")
    gang = world.run("a")
    world.cluster.nodes[0] = dataclasses.replace(world.cluster.nodes[0], draining=True)
    world.settle()
    assert gang.gang.order is Order.SAVE_AND_STOP
    gang.finish(5, stopped=True)
    assert world.state("a") == "starting preempted"
    assert [rank.node for rank in world.store.job("a").ranks] == ["b", "c"]


@pytest.mark.parametrize(
    ("node_leaves", "state"), [(True, "starting host_lost"), (False, "failed host_lost")]
)
def test_losing_a_node_costs_no_retry_but_losing_only_an_agent_does(world, node_leaves, state):
    on_nodes(world, "a", "b", "c")
    gang = world.run("a", recovery={"max_retries": 0})
    gang.emit(Failed("worker_error", "Connection reset by peer."), Exited(1), rank=0)
    gang.lost[1] = "It died."
    world.settle()
    if node_leaves:
        del world.cluster.nodes[1]
    world.wait(5)
    assert (world.state("a"), world.reason("a")[:17]) == (state, "Rank 1 on host-b:")


def test_an_attempt_that_was_placed_on_a_lost_node_is_reported_as_its_loss(world):
    on_nodes(world, "a", "b", "c")
    world.queue("a")
    del world.cluster.nodes[1]
    world.cluster.gangs.clear()
    assert (world.state("a"), world.store.job("a").recovery.retries) == ("starting host_lost", 0)


def test_a_gang_whose_agents_never_answer_ends_all_the_same(world):
    world.run("a").lost[1] = "The node died."
    assert world.state("a") == "running"
    world.now += EXIT_SECONDS + 1
    assert (world.state("a"), world.store.job("a").attempt) == ("starting host_lost", 2)


def test_a_node_that_is_the_first_cause_twice_is_avoided_for_a_day_unless_it_is_needed(world):
    on_nodes(world, "a", "b", "c")
    world.run("a")
    for _ in range(2):
        assert [rank.node for rank in world.store.job("a").ranks] == ["a", "b"]
        crash(world)
        world.wait(5)
    assert [rank.node for rank in world.store.job("a").ranks] == ["a", "c"]
    for later, avoided in ((0, [False, True, False]), (MEMORY_SECONDS, [False] * 3)):
        assert [
            node.avoided for node in mark_avoided(world.cluster.nodes, world.store, world.now + later)
        ] == avoided
    world.stop("a")
    world.cluster.gang_of("a", "train").obey_kill()
    assert len(world.queue("b", hosts=3, sections={"training": {"batch_size": 6}}).gang.ranks) == 3


def test_a_job_that_fails_wherever_it_goes_gets_only_one_node_avoided(world):
    on_nodes(world, "a", "b", "c", "d")
    world.run("a", hosts=1)
    while not world.store.job("a").state.ended:
        crash(world, rank=0)
        world.wait(40)

    assert world.store.faults(since=-1) == {"a": 2}


def test_a_retry_is_given_back_when_its_node_is_later_found_to_be_lost(world):
    on_nodes(world, "a", "b", "c")
    world.run("a")
    crash(world)
    world.wait(20)
    assert world.store.job("a").recovery.retries == 1

    del world.cluster.nodes[1]
    world.settle()

    assert world.store.job("a").recovery.retries == 0


def test_a_script_does_not_take_the_hosts_that_a_job_has_left_after_losing_a_node(world):
    on_nodes(world, "a", "b")
    gang = world.run("a")
    del world.cluster.nodes[1]
    gang.lost[1] = "The node died."
    world.settle()
    gang.obey_kill()
    world.queue("script", 1, sections={"script": SCRIPT})

    world.cluster.nodes.append(cpu_node("c", 1))

    assert (world.state("a"), world.state("script")) == ("starting host_lost", "queued waiting_for_hosts")


def test_a_job_outlives_the_only_node_of_an_embedded_ray(world):
    world.run("a").lost.update({0: "Gone.", 1: "Gone."})
    world.cluster.nodes = []

    assert world.state("a") == "restarting cluster_too_small"


@pytest.mark.parametrize(("saved", "state"), [([], "running worker_died"), ([8], "failed checkpoint_error")])
def test_a_job_goes_back_to_the_run_that_it_began_from_only_if_it_never_saved(world, saved, state):
    world.queue("a").emit(Started(2, is_borrowed=True), *(Saved(n, "/a", 1, [n]) for n in saved))
    crash(world)

    (gang := world.cluster.gang_of("a", "train")).emit(Started(2, is_borrowed=True))
    world.settle()
    if saved:
        gang.obey_kill()

    assert world.state("a") == state


def test_a_resumed_job_does_not_start_again_in_a_directory_that_the_service_cannot_see(world, tmp_path):
    on_nodes(world, "a", "b")
    gang = world.run("a")
    gang.emit(Saved(5, "/a/5", 1, [5]))
    world.stop("a")
    gang.finish(5, stopped=True)
    world.settle()
    jobs = Operations.on(world.store, world.cluster, StorageRoot(tmp_path), TOKEN).jobs
    asyncio.run(jobs.resume(ADMIN, "a", None, ""))
    world.settle()
    world.cluster.gang_of("a", "prepare").prepare()

    world.start("a", at=0).obey_kill()

    assert (world.state("a"), world.store.job("a").step) == ("stopped resume_refused", 5)
    assert "had saved step 5, and /a is now empty" in world.reason("a")


def test_a_job_whose_checkpoints_have_vanished_fails_and_keeps_its_rows(world):
    world.run("a").emit(step(5), Saved(5, "/a/5", 1, [5]))
    crash(world)
    world.start("a", at=0).obey_kill()
    assert world.state("a") == "failed checkpoint_error"
    assert [row.step for row in world.store.metrics("a", 0, 10)] == [1, 5]


def test_storage_that_is_down_is_waited_for_and_blames_no_node(world):
    gang = world.run("a")
    gang.emit(Failed("storage_error", "No space left on device."))
    world.settle()
    gang.obey_kill()
    assert world.state("a") == "restarting storage_error"
    world.wait(10)
    assert (world.state("a"), world.store.faults(since=-1)) == ("starting storage_error", {})


def test_a_fault_while_stopping_stops_and_one_while_preparing_prepares_again(world):
    world.run("a")
    world.stop("a")
    crash(world)
    world.submit("b")
    world.cluster.gang_of("b", "prepare").emit(Exited(-9))
    assert [world.state("a"), world.state("b")] == ["stopped worker_died", "preparing worker_died"]
    world.cluster.gang_of("b", "prepare").prepare()
    assert world.state("b") == "starting"


def test_an_attempt_whose_node_leaves_before_it_starts_has_lost_a_host_and_no_retry(world):
    world.queue("a")
    world.cluster.nodes, world.cluster.gangs = [cpu_node("other")], {}

    assert world.state("a") == "starting host_lost"
    assert (world.store.job("a").attempt, world.store.job("a").recovery.retries) == (2, 0)
