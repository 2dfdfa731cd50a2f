"""Tracks the stage of this worker's main thread, and the time spent in each, for the heartbeat thread."""

import collections
import statistics
import time
from enum import StrEnum

from meshwright.events.kinds import Progress

RECENT_STEPS = 20


class Stage(StrEnum):
    """In the order in which a worker passes them. The last three come again at later steps."""

    STARTING = "starting"
    PREPARING = "preparing"
    JOINING = "joining"
    LOADING = "loading"
    RESTORING = "restoring"
    COMPILING = "compiling"
    SCRIPT = "running its script"
    STEPPING = "stepping"
    EVALUATING = "evaluating"
    SAVING = "saving"


_position = (Stage.STARTING, 0, 0)
# The seconds in earlier stages, and when this one began. One value, so that no reader sees half a change.
_clock: tuple[dict[str, float], float] = ({}, time.monotonic())
_recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=RECENT_STEPS)
_process: int | None = None


def mark(stage: Stage, step: int | None = None, part: int = 0) -> None:
    """Records progress. All ranks make the same marks, so the one that is behind holds up the others."""
    global _position, _clock
    if stage is not _position[0]:
        _clock = (_spent(), time.monotonic())
    _position = (stage, _position[1] if step is None else step, part)


def advance() -> None:
    """Records progress within the present stage and step."""
    stage, step, part = _position
    mark(stage, step, part + 1)


def position() -> tuple[Stage, int, int]:
    return _position


def note_step(seconds: float, host_seconds: float) -> None:
    _recent.append((seconds, host_seconds))


def note_process(index: int) -> None:
    global _process
    _process = index


def heartbeat(preempted: bool) -> Progress:
    means = [statistics.fmean(column) for column in zip(*_recent.copy(), strict=True)] or [0.0, 0.0]
    return Progress(*_position, preempted, _spent(), means[0], means[1], _process)


def _spent() -> dict[str, float]:
    (before, since), name = _clock, _position[0].value
    return before | {name: before.get(name, 0.0) + time.monotonic() - since}
