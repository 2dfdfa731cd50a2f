"""What the client returns. Fields may be added, so do not unpack these by position."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from meshwright.events import Evaluated, ExpertLoads, Notice, Sampled, Scored, Started, Step, Tokenizing
from meshwright_client.plans import Plan


@dataclass(frozen=True)
class Worker:
    rank: int
    host: str
    pid: int


@dataclass(frozen=True)
class Wait:
    held_by: str
    """One of "hosts", "quota", "priority", "use", "age" and "sweep"."""
    why: str
    start: datetime | None
    """About when the job will start. None if the length of a job ahead of it is not known."""


@dataclass(frozen=True)
class Displaced:
    id: str
    name: str
    owner: str


@dataclass(frozen=True)
class JobStatus:
    id: str
    name: str
    state: str
    """Such as "running". One that is newer than this client reads "unknown", and `ended` still holds."""
    ended: bool
    step: int
    total_steps: int
    loss: float | None
    eval_loss: float | None
    attempt: int
    mesh: dict[str, int] | None
    reason: str | None
    """Why the job waits, restarted, runs on fewer hosts, ended early or failed."""
    reason_code: str | None
    workers: tuple[Worker, ...]
    checkpoint_directory: str | None
    """A script has none, and its `total_steps` is 0."""
    created_at: datetime
    kind: str
    """One of "model", "task" and "script"."""
    mode: str
    traceback: str | None
    """The traceback of the error in your code that failed the job."""
    result: Any
    """What a script that succeeded returned. `Client.jobs` leaves it out."""
    plan: Plan | None
    """None if the planner had nothing to decide. `Client.jobs` leaves it out."""
    force: bool
    priority: int
    hosts: int
    """The hosts of the present or last attempt. An elastic job may have fewer than `requested_hosts`."""
    requested_hosts: int
    retries: int
    """How many of `max_retries` it has used since it last made progress."""
    max_retries: int
    initial_eval_loss: float | None = None
    """Before the first update."""
    best_eval_loss: float | None = None
    """The lowest of any step, which is `best_step`."""
    best_step: int | None = None
    owner: str = ""
    tags: tuple[str, ...] = ()
    sweep: str | None = None
    """The id of the sweep that it is a run of."""
    wait: Wait | None = None
    """What holds a job that waits for hosts."""
    objective: str | None = None
    """A model's `objective.kind`."""
    reward: float | None = None
    """The mean reward in the last logged step of a `grpo` job."""


@dataclass(frozen=True)
class Resumed:
    status: JobStatus
    notes: tuple[str, ...]
    """What to know about the changes, such as that they reshape the learning-rate schedule."""


@dataclass(frozen=True)
class StateChange:
    state: str
    reason: str | None
    reason_code: str | None


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: str
    bytes: int
    damage: str | None = None
    """What is wrong with it, if it was verified and has a fault."""
    eval_loss: float | None = None
    """Of its step, if that was evaluated. `Job.watch` leaves it out."""
    is_best: bool = False
    """Whether it has the lowest evaluation loss of those that are kept."""


@dataclass(frozen=True)
class LogLine:
    time: datetime
    attempt: int
    rank: int
    text: str


JobEvent = (
    StateChange
    | Tokenizing
    | Plan
    | Started
    | Evaluated
    | Step
    | Sampled
    | Scored
    | ExpertLoads
    | Checkpoint
    | Notice
    | LogLine
)


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    accelerator: str
    chips: int
    free_chips: int
    cpu_hosts: int
    free_cpu_hosts: int
    slice: str | None
    topology: str | None
    job_ids: tuple[str, ...]
    avoided: bool
    """Whether it was the first cause of two faults in a day."""
    draining: bool
    """Whether the cluster has given notice that it will take the node away."""


@dataclass(frozen=True)
class MeasuredLink:
    """One rate of one kind of node. It mirrors `meshwright.hardware.links`, which is slower to load."""

    platform: str
    device_kind: str
    devices_per_host: int
    scope: str
    """Either "link", within a host or a TPU slice, or "network", between those."""
    bytes_per_second: float
    measured_at: str
    check: str
    """The id of the job that measured it."""
    hosts: int
    over_tcp: bool
    variables: dict[str, str]
    """The rate holds only for jobs that set these `environment.variables`."""


@dataclass(frozen=True)
class KeptLinks:
    links: tuple[MeasuredLink, ...]
    notes: tuple[str, ...]
    """Why other rates were not kept."""


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]
    can_grow: bool
    links: tuple[MeasuredLink, ...] = ()
    """What checks have measured, and jobs are planned with."""
