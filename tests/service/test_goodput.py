"""The scheduler on a fake clock, against sums by hand."""

import asyncio

import pytest

from meshwright.events import Exited, Progress, Saved, Started
from meshwright_service.jobs.vitals import vitals_of
from meshwright_service.store import State, StateChange, Update
from tests.service.fakes import step


def vitals(world):
    job = world.store.job("a")
    return asyncio.run(world.store.reports.read(lambda snapshot: vitals_of(snapshot, job, world.now)))


def after(world, seconds, *events, action="train"):
    world.now += seconds
    world.cluster.gang_of("a", action).emit(*events)
    world.settle()


@pytest.fixture
def first_attempt(world):
    """It is prepared for 4 s, starts in 6 and compiles in 10. Then come 40 steps of 0.5 s, and two pauses."""
    world.submit("a", hosts=1, sections={"training": {"steps": 100}})
    update = Update(world.store.job("a"), world.now)
    update.add(StateChange(State.PREPARING))  # As submitting does.
    world.store.save(update)
    world.now += 4
    world.cluster.gang_of("a", "prepare").prepare()
    world.settle()
    after(world, 6, Started(0))
    beat = Progress("stepping", 41, spent={"compiling": 10, "saving": 3, "evaluating": 2})
    rows = [step(number, step_seconds=0.5) for number in (10, 20, 30, 40)]
    after(world, 35, *rows[:2], Saved(25, "/25", 1, [25]), *rows[2:], beat)


def test_the_time_left_allows_for_pauses_like_those_so_far(world, first_attempt):
    assert vitals(world).account.goodput == pytest.approx(20 / 45)
    assert vitals(world).seconds_left == pytest.approx(60 * 0.5 * 25 / 20)


def test_a_fault_loses_the_steps_past_the_checkpoint_and_every_second_is_accounted_for(world, first_attempt):
    after(world, 9, Exited(-9))
    assert vitals(world).account.seconds["lost"] == 7.5
    after(world, 2, Started(25))
    after(world, 19, step(100, step_seconds=0.25))
    world.cluster.gang_of("a", "train").finish(100)
    world.settle()
    world.now += 1000

    account = vitals(world).account
    expected = {"kept": 12.5 + 18.75, "lost": 7.5, "saving": 3, "evaluating": 2, "starting": 6 + 10 + 2}
    assert account.seconds == expected | {"stalled": 9 + 0.25, "waiting": 0, "preparing": 4}
    assert (account.total_seconds, account.device_seconds) == (75, 71)
    assert [(each.seconds, each.lost_steps) for each in account.tries] == [(50, 15), (21, 0)]
    assert [each.outcome.state for each in account.tries] == ["restarting", "succeeded"]


def test_time_in_the_queue_counts_and_costs_no_devices(world):
    holder = world.run("holder")
    world.queue("a")
    world.now += 30
    holder.finish(10)
    world.settle()
    world.now += 5

    account = vitals(world).account
    assert (account.seconds["waiting"], account.device_seconds, account.goodput) == (30, 10, None)
