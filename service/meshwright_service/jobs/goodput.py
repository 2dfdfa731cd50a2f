"""Where a job's time went, from its changes of state and what its attempts reported."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from meshwright.events.progress import Stage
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


@dataclass(frozen=True)
class Try:
    attempt: Attempt
    began: float
    seconds: float
    """For which it held its hosts."""
    last_step: int
    lost_steps: int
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
_USE_OF = {State.PREPARING: Use.PREPARING, State.STARTING: Use.STARTING}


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
    is_going = job.state in (State.RUNNING, State.STOPPING, State.SUCCEEDED)
    kept_until = job.step if is_going else job.recovery.saved_step
    tries = []
    for attempt in reversed(attempts):
        own = held.pop(attempt.number, [])
        left = sum(span.seconds for span in own if span.state is not State.STARTING)
        first, last = attempt.first_step or 0, attempt.last_step or 0
        each = attempt.seconds / max(last - first, 1)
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
            total = sum(span.seconds for span in own)
            tries.append(
                Try(attempt, own[0].began, total, max(last, first + kept), lost, outcomes.get(attempt.number))
            )
    return Account(spans, tries[::-1], seconds)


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
            spans[-1] = Span(state, entry.attempt, last.began, last.seconds + seconds)
        else:
            spans.append(Span(state, entry.attempt, entry.time, seconds))
    return spans, outcomes
