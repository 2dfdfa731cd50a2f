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


def test_speed_and_time_left_go_while_no_step_is_taken_and_come_back(world, first_attempt):
    after(world, 20, Progress("stepping", 41))
    assert (vitals(world).step_age, vitals(world).speed.step_seconds) == (20, 0.5)
    after(world, 20, Progress("stepping", 41))
    stale = vitals(world)
    assert (stale.step_age, stale.is_stale, stale.speed, stale.seconds_left) == (40, True, None, None)
    after(world, 5, Progress("stepping", 42))  # A step that is not logged counts too.
    assert (vitals(world).step_age, vitals(world).speed.step_seconds) == (0, 0.5)


def test_a_slow_step_is_not_stale_and_a_long_evaluation_is(world):
    gang = world.run("a", hosts=1)
    gang.emit(step(2, step_seconds=60.0), Progress("stepping", 3), at=world.now)
    world.settle()
    world.now += 170
    assert not vitals(world).is_stale
    after(world, 100, Progress("evaluating", 3, part=900))
    assert (vitals(world).step_age, vitals(world).is_stale) == (210, True)


def test_heartbeats_raise_the_count_of_lost_steps_which_stays_a_lower_bound(world, first_attempt):
    after(world, 4, Progress("stepping", 49))
    assert vitals(world).account.tries[0].lost_steps == 0
    after(world, 1, Exited(-9))
    killed = vitals(world).account.tries[0]
    assert (killed.last_step, killed.lost_steps, killed.is_exact) == (46, 21, False)


@pytest.mark.parametrize(("now", "expected"), [(False, (22, True)), (True, (20, False))])
def test_only_an_attempt_that_saved_as_it_stopped_lost_a_known_number(world, first_attempt, now, expected):
    after(world, 2, Saved(45, "/45", 1, [25, 45]))
    world.stop("a", now)
    gang = world.cluster.gang_of("a", "train")
    if now:
        gang.obey_kill()
    else:
        gang.emit(Saved(47, "/47", 1, [25, 45, 47]))
        gang.finish(47, stopped=True)
    world.settle()
    update = Update(world.store.job("a"), world.now)
    update.set_recovery(saved_step=25)  # As a resume from that step does.
    world.store.save(update)
    (stopped,) = vitals(world).account.tries
    assert (stopped.lost_steps, stopped.is_exact) == expected


def test_a_checkpoint_that_was_skipped_keeps_no_step_and_is_not_the_last_save(world, first_attempt):
    first_save = vitals(world).saved_at
    after(world, 1, Saved(40, "/40", 1, [25, 40]), Exited(-9))
    after(world, 1, Started(25), step(35, step_seconds=0.5))
    assert vitals(world).saved_at == first_save
    after(world, 5, Exited(-9))
    assert [each.lost_steps for each in vitals(world).account.tries[:2]] == [15, 10]
