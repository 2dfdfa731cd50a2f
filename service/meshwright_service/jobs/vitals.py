"""How a job is doing: its speed, its time left, its goodput and its slowest host."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.events import Step
from meshwright_service.jobs.goodput import Account, Use, account
from meshwright_service.store import Job, Pace, Snapshot, State

_RECENT_ROWS = 10
_STRAGGLING = 0.2
"""A rank straggles if it works this share of a step longer than the usual rank does."""


@dataclass(frozen=True)
class Speed:
    """Medians over the last logged steps of the present attempt."""

    step_seconds: float | None
    tokens_per_second: float
    mfu: float | None
    last: Step


@dataclass(frozen=True)
class Vitals:
    speed: Speed | None
    seconds_left: float | None
    account: Account
    paces: list[Pace]
    saved_at: float | None
    straggler: Pace | None


def vitals_of(snapshot: Snapshot, job: Job, now: float) -> Vitals:
    speed, saves = _speed(snapshot, job), snapshot.events(job.id, "saved", last=1)
    spent = account(job, snapshot.events(job.id, "state"), snapshot.attempts(job.id), now)
    seconds_left = None
    if speed and speed.step_seconds:
        stepping = spent.seconds[Use.KEPT] + spent.seconds[Use.LOST]
        pauses = (spent.seconds[Use.SAVING] + spent.seconds[Use.EVALUATING]) / stepping if stepping else 0
        seconds_left = max(job.total_steps - job.step, 0) * speed.step_seconds * (1 + pauses)
    paces = snapshot.paces(job.id)
    present = [pace for pace in paces if pace.attempt == job.attempt and job.state is State.RUNNING]
    return Vitals(speed, seconds_left, spent, paces, saves[0].time if saves else None, _straggler(present))


def _speed(snapshot: Snapshot, job: Job) -> Speed | None:
    if job.state is not State.RUNNING:
        return None
    entries = [entry for entry in snapshot.last_steps(job.id, _RECENT_ROWS) if entry.attempt == job.attempt]
    if not (steps := [entry.event for entry in entries if isinstance(entry.event, Step)]):
        return None
    return Speed(
        _median([step.step_seconds for step in steps]),
        statistics.median(step.tokens_per_second for step in steps),
        _median([step.mfu for step in steps]),
        steps[-1],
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
