"""One job's trouble stays its own, and the service's own silence is blamed on no job."""

import sqlite3

import pytest

from meshwright.events import Exited, Output, Progress, Saved, Started, encode
from meshwright_service.cluster.news import News
from meshwright_service.cluster.spool import BATCH
from meshwright_service.scheduler import line
from meshwright_service.store import Gang, Rank, Update
from tests.service.fakes import FakeCluster, cpu_node, step

GANG = Gang("j-1", "train", (Rank("a", "host-a"),))


def test_a_job_that_cannot_be_stored_fails_alone(world):
    gangs = [world.run(name, hosts=1) for name in "ab"]
    gangs[0].emit(Output("caf\udce9"))
    gangs[1].emit(step(2))
    assert (world.state("a"), world.state("b")) == ("failed service_error", "running")
    assert (world.store.job("b").step, world.cluster.gang_of("a", "train")) == (2, None)


def test_a_job_that_cannot_be_placed_fails_alone(world, monkeypatch):
    sizes_of = line.sizes_of
    monkeypatch.setattr(line, "sizes_of", lambda job: sizes_of(job) if job.id == "b" else 1 / 0)
    world.queue("a")
    world.queue("b")
    assert (world.state("a"), world.state("b")) == ("failed service_error", "starting")
    assert world.reason("a") == "The service could not handle this job: ZeroDivisionError: division by zero."


def test_a_job_whose_row_cannot_be_read_fails_alone(world, tmp_path):
    world.run("a", hosts=1)
    gang = world.run("b", hosts=1)
    world.store._live.clear()  # As after a restart.
    with sqlite3.connect(tmp_path / "store") as raw:
        raw.execute("UPDATE jobs SET gang = '{' WHERE id = 'a'")
    raw.close()
    gang.emit(step(2))
    assert (world.state("a"), world.store.job("b").step) == ("failed service_error", 2)


def test_a_stored_job_with_a_million_hosts_looks_at_no_more_sizes_than_the_cluster_has(world, tmp_path):
    """A release accepted such a job."""
    world.restart(FakeCluster([cpu_node(cpus=0)]))
    world.queue("a", sections={"resources": {"min_hosts": 1}})
    with sqlite3.connect(tmp_path / "store") as raw:
        for column, top in (("spec", "$"), ("recovery", "$.full_spec")):
            values = f"'{top}.resources.hosts', 1048576, '{top}.training.batch_size', 1048576"
            raw.execute(f"UPDATE jobs SET {column} = json_set({column}, {values})")
    raw.close()
    world.store._live.clear()
    world.restart(FakeCluster([cpu_node(cpus=2)]))
    world.queue("b", hosts=1, sections={"priority": 1})
    assert world.store.job("a").recovery.sizes_checked_to <= 2
    assert world.state("b") in ("starting", "queued waiting_for_hosts")


@pytest.mark.parametrize(("is_late", "order"), [(False, "kill"), (True, "run")])
def test_a_silent_job_is_blamed_unless_its_news_is_late(world, is_late, order):
    gang = world.run("a", hosts=1, recovery={"step_timeout_seconds": 30})
    gang.emit(Progress("stepping", 50))
    for seconds in range(0, 60, 5):
        gang.lag = seconds if is_late else 0
        world.scheduler.reconcile()
        world.now += 5
    assert gang.gang.order == order


def test_news_is_as_late_as_the_link_was_deaf_until_the_agent_has_answered_again():
    now = 0.0
    news = News(GANG, lambda: None, lambda: now)
    now = 300.0
    assert news.sighting(GANG).lag == 300
    news.receive(0, [], asked_at=0.0)
    assert news.sighting(GANG).lag == 300
    news.receive(0, [], asked_at=now)
    assert news.sighting(GANG).lag == 0


def test_a_gang_is_given_up_when_its_link_is_stuck_but_not_when_the_whole_service_was_paused():
    now = 0.0
    news = News(GANG, lambda: None, lambda: now)
    now = 3600.0
    assert not news.sighting(GANG).gone
    for _ in range(100):
        now += 1
        news.note_listening()
        assert not news.sighting(GANG).gone
    seen = []
    for _ in range(70):
        now += 1
        seen.append(news.sighting(GANG).gone)
    assert (seen.index(True), seen[-1]) == (59, True)


def test_a_flood_comes_in_portions_and_before_the_loss_of_its_rank():
    news, lines = News(GANG, lambda: None, lambda: 0.0), [Output(str(n)) for n in range(BATCH)]
    news.receive(0, [(n, float(n), encode(line), False) for n, line in enumerate(lines)], 0.0)
    news.lose(0, "It died.")
    first = news.sighting(GANG)
    assert 0 < len(first.records) < BATCH
    assert (first.lost, first.lag) == ({}, BATCH - 1 - len(first.records))

    told = list(first.records)
    while not (
        sighting := news.sighting(Gang("j-1", "train", (Rank("a", "host-a", cursor=len(told)),)))
    ).lost:
        told += sighting.records
    assert [record.event for record in (*told, *sighting.records)] == lines


def test_a_running_job_is_told_to_hold_a_checkpoint_until_the_job_that_starts_from_it_has_saved(world):
    first = world.run("a", hosts=1)
    second = world.queue("b", hosts=1, source="/a/attempt-000001/step-000000002")
    assert first.held == ("attempt-000001/step-000000002",)
    second.emit(Started(2, is_borrowed=True), Saved(3, "/b/3", 1, [3]))
    world.settle()
    assert first.held == ()


def test_going_far_back_takes_several_passes_between_which_others_are_served(world):
    first, other = world.run("a", hosts=1), world.run("b", hosts=1)
    update = Update(world.store.job("a"), world.now)
    for number in range(2, 5001):
        update.add(step(number))
    world.store.save(update)
    first.emit(Exited(-9))
    world.settle()
    world.cluster.gang_of("a", "train").emit(Started(0), step(1, loss=7.0))
    other.emit(step(2))

    world.scheduler.reconcile()
    assert (world.store.job("a").logged_step, world.store.job("b").step) == (3000, 2)
    assert world.state("a") == "running worker_died"
    assert [row.loss for row in world.store.metrics("a", 0, 10)] == [7.0]


def test_a_job_that_starts_from_a_directory_holds_all_of_it_only_while_its_workers_read(world):
    first = world.run("a", hosts=1)
    world.submit("b", hosts=2, source="/a")
    assert first.held == (".",)
    world.cluster.gang_of("b", "prepare").prepare()
    assert (world.state("b"), first.held) == ("queued waiting_for_hosts", ())
