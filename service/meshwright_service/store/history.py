"""What happens to a job, on its way into the store and out of it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from meshwright.events import (
    Described,
    Evaluated,
    ExpertLoads,
    Failed,
    Notice,
    Output,
    Placed,
    Planned,
    Progress,
    Result,
    Sampled,
    Saved,
    Scored,
    Started,
    Step,
    Tokenizing,
)
from meshwright_service.store.records import Job, State


@dataclass(frozen=True)
class StateChange:
    state: State
    reason: str = ""
    reason_code: str = ""


@dataclass(frozen=True)
class Mark:
    """A line in the log of every rank, where an attempt starts or ends."""

    text: str


Happening = (
    StateChange
    | Tokenizing
    | Planned
    | Started
    | Step
    | Evaluated
    | Sampled
    | Scored
    | ExpertLoads
    | Saved
    | Notice
    | Output
    | Failed
    | Result
    | Mark
)


@dataclass(frozen=True)
class Entry:
    event: Happening
    time: float
    attempt: int
    rank: int = 0
    cursor: int = 0
    """Its place in the job's history or log. The store gives it."""


@dataclass
class Update:
    """A job's next value and the entries that lead to it, which the store commits together."""

    job: Job
    now: float
    entries: list[Entry] = field(default_factory=list)
    blamed: list[str] = field(default_factory=list)
    """The ids of the nodes that were the first cause of a fault."""
    heartbeats: dict[tuple[int, int], tuple[str, Progress]] = field(default_factory=dict)
    """By attempt and rank, each with its host."""
    placed: Placed | None = None
    described: Described | None = None
    released_at: float | None = None
    """Until when the attempt that this update ends held its hosts."""

    def set(self, **fields: Any) -> None:
        self.job = dataclasses.replace(self.job, **fields)

    def set_gang(self, **fields: Any) -> None:
        assert self.job.gang is not None
        self.set(gang=dataclasses.replace(self.job.gang, **fields))

    def set_recovery(self, **fields: Any) -> None:
        self.set(recovery=dataclasses.replace(self.job.recovery, **fields))

    def add(self, event: Happening, time: float | None = None, rank: int = 0) -> None:
        self.entries.append(Entry(event, self.now if time is None else time, self.job.attempt, rank))

    def move(self, state: State, reason_code: str = "", reason: str = "", traceback: str = "") -> None:
        if (state, reason_code, reason) != (self.job.state, self.job.reason_code, self.job.reason):
            self.set(state=state, reason_code=reason_code, reason=reason, traceback=traceback)
            self.add(StateChange(state, reason, reason_code))
