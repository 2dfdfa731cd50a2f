"""How a job is doing: its speed, its time left, its goodput and its slowest host."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.events import Step
from meshwright.events.progress import Stage
from meshwright_service.jobs.goodput import Account, Use, account
from meshwright_service.store import Entry, Job, Pace, Snapshot, State

_RECENT_ROWS = 10
_STRAGGLING = 0.2
"""A rank straggles if it works this share of a step longer than the usual rank does."""
_STALE_STEPS = 3
_LEAST_STALE_SECONDS = 30.0
"""The last step is stale once it is older than both. Heartbeats, which tell of steps, come every 5 s."""


@dataclass(frozen=True)
class Speed:
    """Medians over the last logged steps of the present attempt."""

    step_seconds: float | None
    tokens_per_second: float
    mfu: float | None


@dataclass(frozen=True)
class Vitals:
    """The speed, the time left and the straggler are None while the last step is stale."""

    last: Step | None
    """The last logged step of an attempt that is running."""
    step_age: float | None
    """The seconds since the job last took a step."""
    is_stale: bool
    speed: Speed | None
    seconds_left: float | None
    account: Account
    paces: list[Pace]
    saved_at: float | None
    straggler: Pace | None


def vitals_of(snapshot: Snapshot, job: Job, now: float) -> Vitals:
    def is_present(attempt: int) -> bool:
        return job.state is State.RUNNING and attempt == job.attempt

    rows, paces = snapshot.last_steps(job.id, _RECENT_ROWS), snapshot.paces(job.id)
    steps = [row.event for row in rows if is_present(row.attempt) and isinstance(row.event, Step)]
    present_paces = [pace for pace in paces if is_present(pace.attempt)]
    speed = _speed(steps) if steps else None
    step_seconds = max([(speed and speed.step_seconds) or 0.0, *(p.step_seconds for p in present_paces)])
    stepped_at = _stepped_at(job, rows[-1] if steps else None, step_seconds)
    is_stale = stepped_at is not None and now - stepped_at > max(
        _STALE_STEPS * step_seconds, _LEAST_STALE_SECONDS
    )
    if is_stale:
        speed, present_paces = None, []
    if stepped_at is None and rows:
        stepped_at = rows[-1].time
    spent = account(job, snapshot.events(job.id, "state"), snapshot.attempts(job.id), now)
    seconds_left = None
    if speed and speed.step_seconds:
        stepping = spent.seconds[Use.KEPT] + spent.seconds[Use.LOST]
        pauses = (spent.seconds[Use.SAVING] + spent.seconds[Use.EVALUATING]) / stepping if stepping else 0
        seconds_left = max(job.total_steps - job.step, 0) * speed.step_seconds * (1 + pauses)
    return Vitals(
        last=steps[-1] if steps else None,
        step_age=None if stepped_at is None else max(now - stepped_at, 0.0),
        is_stale=is_stale,
        speed=speed,
        seconds_left=seconds_left,
        account=spent,
        paces=paces,
        saved_at=snapshot.saved_at(job.id),
        straggler=_straggler(present_paces),
    )


def _stepped_at(job: Job, row: Entry | None, step_seconds: float) -> float | None:
    """When a running attempt last took a step, or None if it has taken none. `row` is its last logged one.

    Heartbeats come first, since they tell of steps that are not logged and are timed by the service's clock.
    """
    if job.state is not State.RUNNING or job.gang is None or not job.ranks:
        return None
    rank = max(job.ranks, key=lambda rank: (rank.position[1], rank.moved_at))
    stage, step, _ = rank.position
    if row is None or not isinstance(row.event, Step):
        return rank.moved_at if step > job.gang.first_step + 1 else None
    if step < row.event.step:
        return max(row.time, rank.moved_at, job.gang.launched_at)
    if stage == Stage.EVALUATING:  # A rank moves with each batch of an evaluation, and takes no step.
        return min(rank.moved_at, row.time + (step - row.event.step) * step_seconds)
    return rank.moved_at


def _speed(steps: Sequence[Step]) -> Speed:
    return Speed(
        _median([step.step_seconds for step in steps]),
        statistics.median(step.tokens_per_second for step in steps),
        _median([step.mfu for step in steps]),
    )


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _straggler(paces: Sequence[Pace]) -> Pace | None:
    """All ranks take equally long over a step. The one that holds them up is the one that waits least."""
    if len(paces) < 2:
        return None
    *others, slowest = sorted(paces, key=lambda pace: pace.host_seconds)
    excess = slowest.host_seconds - statistics.median(pace.host_seconds for pace in others)
    return slowest if excess > _STRAGGLING * slowest.step_seconds > 0 else None
