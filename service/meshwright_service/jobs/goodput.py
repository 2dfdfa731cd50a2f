"""Where a job's time went, from its changes of state and what its attempts reported."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from meshwright.events.progress import Stage
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.store import Attempt, Entry, Job, State, StateChange


class Use(StrEnum):
    KEPT = "kept"
    LOST = "lost"
    SAVING = "saving"
    EVALUATING = "evaluating"
    STARTING = "starting"
    STALLED = "stalled"
    WAITING = "waiting"
    PREPARING = "preparing"


@dataclass(frozen=True)
class Span:
    """A stretch in one state."""

    state: State
    attempt: int
    began: float
    seconds: float
    is_displaced: bool = False

    @property
    def name(self) -> str:
        return Reason.DISPLACED if self.is_displaced else self.state


@dataclass(frozen=True)
class Try:
    attempt: Attempt
    began: float
    seconds: float
    """For which it held its hosts."""
    last_step: int
    lost_steps: int
    is_exact: bool
    """Whether it is known to have ended at `last_step`. If not, it may have taken and lost more steps."""
    outcome: StateChange | None
    """None while it goes on."""


@dataclass(frozen=True)
class Account:
    """The time between a job's end and its resume does not count."""

    spans: list[Span]
    tries: list[Try]
    seconds: dict[Use, float]

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def goodput(self) -> float | None:
        """None until a step has been timed."""
        is_timed = any(each.attempt.seconds for each in self.tries)
        return self.seconds[Use.KEPT] / self.total_seconds if is_timed and self.total_seconds else None

    @property
    def device_seconds(self) -> float:
        return sum(each.seconds * each.attempt.devices for each in self.tries)


_HOLDING = (State.STARTING, State.RUNNING, State.STOPPING)
_GOING = (State.RUNNING, State.STOPPING, State.SUCCEEDED)
_STOPPING = StateChange(State.STOPPING)
_USE_OF = {State.PREPARING: Use.PREPARING, State.STARTING: Use.STARTING}
_UNFINISHED_STEPS = 3
"""When a worker begins a step, the devices may still be at work on the two before it."""


def account(job: Job, changes: Sequence[Entry], attempts: Sequence[Attempt], now: float) -> Account:
    spans, outcomes = _spans(changes, now)
    seconds = dict.fromkeys(Use, 0.0)
    held = collections.defaultdict(list)
    for span in spans:
        if span.state in _HOLDING:
            held[span.attempt].append(span)
        if span.state not in (State.RUNNING, State.STOPPING):
            seconds[_USE_OF.get(span.state, Use.WAITING)] += span.seconds
    # A job that is not training would go on from its checkpoint, so the steps past that are lost already.
    newest = next((attempt for attempt in reversed(attempts) if attempt.first_step is not None), None)
    is_going = job.state in _GOING and newest is not None and newest.number == job.attempt
    # A resume sets steps aside only once its attempt has started.
    recovery = job.resume.before.recovery if job.resume else job.recovery
    kept_until = job.step if is_going else recovery.saved_step
    if newest and not is_going:  # The job's highest save may be one that was skipped as damaged.
        kept_until = min(kept_until, _saved_step(newest))
    stops = {entry.attempt: entry.cursor for entry in reversed(changes) if entry.event == _STOPPING}
    tries = []
    for attempt in reversed(attempts):
        own = held.pop(attempt.number, [])
        left = sum(span.seconds for span in own if span.state is not State.STARTING)
        first, last = attempt.first_step or 0, attempt.last_step or 0
        each = attempt.seconds / max(last - first, 1)
        if attempt.first_step is not None and not (is_going and attempt is newest):
            # Saves and heartbeats tell of steps past the last one that was logged.
            last = max(last, _saved_step(attempt), attempt.heard_step - _UNFINISHED_STEPS)
        kept, lost = max(kept_until - first, 0), max(last - max(kept_until, first), 0)
        for use, claimed in (
            (Use.KEPT, each * kept),
            (Use.LOST, each * lost),
            (Use.STARTING, attempt.spent.get(Stage.COMPILING, 0.0)),
            (Use.SAVING, attempt.spent.get(Stage.SAVING, 0.0)),
            (Use.EVALUATING, attempt.spent.get(Stage.EVALUATING, 0.0)),
            (Use.STALLED, left),
        ):
            # The workers' clocks are not the service's, so the parts are held to the whole.
            seconds[use] += (part := min(claimed, left))
            left -= part
        if attempt.first_step is not None:
            kept_until = min(kept_until, first)
        if own:
            total, outcome = sum(span.seconds for span in own), outcomes.get(attempt.number)
            is_cut_short = attempt.first_step is None and attempt.number in stops
            if is_cut_short and outcome and _is_put_back(outcome, changes, own[0].began):
                outcome = StateChange(State.STOPPED)
            last = max(last, first + kept)
            is_exact = _ended_at(last, attempt, outcome, stops.get(attempt.number))
            tries.append(Try(attempt, own[0].began, total, last, lost, is_exact, outcome))
    return Account(spans, tries[::-1], seconds)


def _is_put_back(outcome: StateChange, changes: Sequence[Entry], began: float) -> bool:
    """A resume that is stopped before it starts repeats the job's earlier end, which is not its attempt's."""
    return outcome.state.ended and any(entry.time < began and entry.event == outcome for entry in changes)


def _saved_step(attempt: Attempt) -> int:
    return attempt.last_save.step if attempt.last_save else attempt.first_step or 0


def _ended_at(step: int, attempt: Attempt, outcome: StateChange | None, stop_cursor: int | None) -> bool:
    """Only an attempt that finished, or that saved because it was asked to leave, tells its last step."""
    if outcome is not None and outcome.state is State.SUCCEEDED:
        return True
    if outcome is None or attempt.last_save is None or attempt.last_save.step != step:
        return False
    if outcome.state is State.STOPPED and not outcome.reason_code:
        return stop_cursor is not None and attempt.last_save.cursor > stop_cursor
    return outcome.reason_code in (Reason.DISPLACED, Reason.GROWING)


def _spans(changes: Sequence[Entry], now: float) -> tuple[list[Span], dict[int, StateChange]]:
    """Also what followed each attempt."""
    spans: list[Span] = []
    outcomes: dict[int, StateChange] = {}
    for entry, following in itertools.zip_longest(changes, changes[1:]):
        change = entry.event
        assert isinstance(change, StateChange)
        if change.state not in _HOLDING:
            outcomes.setdefault(entry.attempt, change)
        if change.state.ended:
            continue
        # A job that is stopped while it is prepared holds no hosts.
        is_unprepared = change.state is State.STOPPING and entry.attempt in outcomes
        state = State.PREPARING if is_unprepared else change.state
        seconds = max((following.time if following else now) - entry.time, 0.0)
        last = spans[-1] if spans else None
        if last and (last.state, last.attempt) == (state, entry.attempt):
            spans[-1] = dataclasses.replace(last, seconds=last.seconds + seconds)
        else:
            is_displaced = state is State.RESTARTING and change.reason_code == Reason.DISPLACED
            spans.append(Span(state, entry.attempt, entry.time, seconds, is_displaced))
    return spans, outcomes
