"""A cluster as the scheduler sees it."""

import functools
import math
import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

from meshwright.events import Event
from meshwright.hardware.chips import CHIPS, OTHER_TPU, Platform
from meshwright.launch import Assignment
from meshwright_service.store import Gang

_Result = TypeVar("_Result")


class ClusterError(Exception):
    """The cluster cannot be started or reached. The message is one line."""


@dataclass(frozen=True)
class Node:
    """A node of the cluster. The free counts subtract what other users hold, but not what our gangs hold."""

    id: str
    host: str
    cpus: int
    """Each CPU counts as one host of a `cpu` job."""
    free_cpus: int
    accelerator: str = "cpu"
    """A name in the table of chips, or else the cluster's own, in lower case."""
    chips: int = 0
    free_chips: int = 0
    slice: str = ""
    topology: str = ""
    place_in_slice: int = 0
    draining: bool = False
    """Whether the cluster has given notice that it will take the node away."""
    avoided: bool = False
    """Whether it has caused faults. The scheduler sets this."""
    link_domain: str = ""
    """The rack whose GPUs NVLink joins, where it reaches beyond a host."""

    def __hash__(self) -> int:
        return hash(self.id)  # Placement hashes every node many times a pass.


@dataclass(frozen=True)
class Capacity:
    nodes: tuple[Node, ...]
    can_grow: bool
    refused: frozenset[str] = frozenset()
    """The jobs for which the autoscaler has said that it cannot add enough nodes."""


@dataclass(frozen=True)
class Wish:
    """Hosts that a job holds or waits for."""

    accelerator: str
    """The name that `Node.accelerator` has for it."""
    hosts: int
    devices_per_host: int
    topology: str | None = None
    slices: int = 1

    @functools.cached_property
    def platform(self) -> Platform:
        return "tpu" if self.accelerator == OTHER_TPU else CHIPS[self.accelerator].platform

    @property
    def chips_per_host(self) -> int:
        """A TPU chip may be two devices."""
        if not self.topology:
            return self.devices_per_host
        return math.prod(map(int, self.topology.split("x"))) * self.slices // self.hosts

    @functools.cached_property
    def chips(self) -> int:
        """What it takes of a quota, in which a `cpu` host counts as one."""
        return self.hosts * (1 if self.platform == "cpu" else self.chips_per_host)


@dataclass(frozen=True)
class Need:
    """What a job has of the cluster, and what more it could use."""

    job: str
    sizes: tuple[Wish, ...]
    """The sizes that the job can run at, smallest first, beginning with its present size."""
    held: int = 0
    """How many hosts it has."""
    nodes: frozenset[str] = frozenset()
    """The nodes that the job runs on, or that wait for its next attempt."""


@dataclass(frozen=True)
class Record:
    """A worker's event, with the number and time that its agent gave it."""

    rank: int
    number: int
    time: float
    event: Event
    after_kill: bool = False
    """The agent had been told to kill the worker, so this is no sign of a fault."""


@dataclass(frozen=True)
class Sighting:
    """What the cluster has to report about a gang: its workers' events, their pids, and lost ranks."""

    records: tuple[Record, ...] = ()
    """Each rank's records are in order. They are repeated until the gang's cursors have passed them."""
    pids: Mapping[int, int] = field(default_factory=dict)
    lost: Mapping[int, str] = field(default_factory=dict)
    """The ranks whose agents died, each with what is known of why."""
    gone: bool = False
    """The cluster has no such gang."""
    lag: float = 0.0
    """How many seconds this report is behind the gang, because of the service's own delay."""


@dataclass(frozen=True)
class Work:
    """What a gang is there to do."""

    assignment: Assignment
    read_code: Callable[[], bytes]
    """Gives the job's archive, or nothing. That takes a while, and any thread may call it."""
    held: tuple[str, ...] = ()
    """The checkpoints that its retention must spare for now, as `Claim.held` gives them."""
    withheld: tuple[str, ...] = ()
    """The secrets that the job names and its owner may not have."""
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False, compare=False)
    """Where the secrets' values are."""

    @property
    def secrets(self) -> dict[str, str]:
        names = [name for name in self.assignment.spec["environment"]["secrets"] if name not in self.withheld]
        return {name: self.environment[name] for name in names if name in self.environment}


class Cluster(Protocol):
    """Only `profile` waits for the cluster. Other methods leave an order, or return what is known."""

    @property
    def embedded(self) -> bool:
        """Whether it is this machine alone, and so has the service's files and ends with the service."""

    def capacity(self) -> Capacity: ...

    def listen(self, listener: Callable[[], None]) -> None:
        """Calls `listener`, from any thread, when there is news."""

    def launch(self, gang: Gang, work: Work) -> None:
        """Reserves a new gang's hosts and starts a worker on each, with its own `Group` if it trains."""

    def follow(self, gang: Gang, work: Work) -> Sighting:
        """Passes on a gang's order and cursors. One that an earlier service launched is found by name."""

    def keep_only(self, names: Collection[str]) -> None:
        """Ends every other gang of this service, and frees its hosts."""

    def ask_for(self, needs: Sequence[Need]) -> None:
        """Keeps or requests nodes for `needs`, in order. Any node without a gang may then leave."""

    def profile(self, gang: Gang, rank: int, seconds: float) -> AsyncIterator[bytes]:
        """The pieces of a ZIP archive of one worker's profile. Raises ProfileError."""

    def check(self) -> None:
        """Raises ClusterError if the cluster is gone for good."""


@runtime_checkable
class Relay(Protocol):
    """A cluster that is reached through a process which runs as jobs do, and not as the service does."""

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs one of `checkpoints.ON_DISK` in that process, and waits for it."""
