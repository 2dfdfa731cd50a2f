"""What the service and its relay say to each other. No message lets the relay ask for anything."""

from dataclasses import dataclass
from typing import Any

from meshwright_service.cluster import Capacity, Need
from meshwright_service.store import Gang, Order

PROTOCOL = 1
"""Rises when one end would misread the other."""


@dataclass(frozen=True)
class Hello:
    protocol: int
    store_id: str


@dataclass(frozen=True)
class Open:
    """Launches a gang, or finds one that an earlier service launched. Its code is the attachment."""

    gang: Gang
    is_new: bool
    assignment: str
    held: tuple[str, ...]
    secrets: dict[str, str]


@dataclass(frozen=True)
class Wanted:
    """The parts of a gang and its work that change while it runs."""

    order: Order
    cursors: tuple[int, ...]
    held: tuple[str, ...]


@dataclass(frozen=True)
class Orders:
    sent_at: float
    """By the service's monotonic clock."""
    gangs: dict[str, Wanted] | None = None
    """Every gang that should go on. As in `needs`, None means that nothing has changed."""
    needs: tuple[Need, ...] | None = None


@dataclass(frozen=True)
class Call:
    """Runs one of `checkpoints.ON_DISK`."""

    id: int
    function: str
    arguments: list[Any]


@dataclass(frozen=True)
class NextPiece:
    """Asks for the next piece of a profile. The first request for a `profile` begins it."""

    id: int
    profile: int
    gang: str
    rank: int
    seconds: float


@dataclass(frozen=True)
class Seen:
    """A `Sighting`. Each record is its rank, number, time, encoded event and whether it came after a kill."""

    records: tuple[tuple[int, int, float, str, bool], ...]
    pids: dict[int, int]
    lost: dict[int, str]
    gone: bool
    lag: float


@dataclass(frozen=True)
class Report:
    """What has changed since the last one."""

    answers_to: float
    """The `sent_at` of the last orders that were read before it was made, which tells how old it is."""
    capacity: Capacity | None
    gangs: dict[str, Seen]


@dataclass(frozen=True)
class Answer:
    """To a `Call`, or to a `NextPiece`, whose piece is the attachment."""

    id: int
    value: Any = None
    error: str = ""
    is_bad_input: bool = False


@dataclass(frozen=True)
class Farewell:
    """Why the relay ends the connection."""

    reason: str


FromService = Hello | Open | Orders | Call | NextPiece
FromRelay = Report | Answer | Farewell
