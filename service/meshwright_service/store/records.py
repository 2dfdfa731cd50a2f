"""A job as the store knows it. `Gang` and its parts are stored as JSON, so a new field needs a default."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from meshwright.events import Described, Placed
from meshwright.hardware.links import MeasuredLink
from meshwright.spec import Document, JobPlan
from meshwright.spec.credentials import without_credentials
from meshwright.spec.tracking import without_webhook
from meshwright_protos.v1.limits import FIRST_ADMIN

HALVING_FACTOR = 3
"""At each rung of a sweep one run in so many goes on, for so many times as long."""

_SILENT_SECONDS = 60


class State(StrEnum):
    PREPARING = "preparing"
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    RESTARTING = "restarting"
    STOPPING = "stopping"
    STOPPED = "stopped"
    SUCCEEDED = "succeeded"
    FAILED = "failed"

    @property
    def ended(self) -> bool:
        return self in (State.STOPPED, State.SUCCEEDED, State.FAILED)


WAITING = (State.QUEUED, State.RESTARTING)
"""The states of a prepared job that has no hosts."""


class Order(StrEnum):
    """What a gang's workers should do."""

    RUN = "run"
    SAVE_AND_STOP = "save_and_stop"
    KILL = "kill"


@dataclass(frozen=True)
class Rank:
    """One host of a gang: where it is, what it holds there, and how far its worker has come."""

    node: str
    host: str
    cpus: int = 0
    chips: int = 0
    slice: int = 0
    pid: int | None = None
    cursor: int = 0
    """How many of its agent's events are in the store."""
    finished: bool = False
    failed: bool = False
    exited: bool = False
    position: tuple[str, int, int] = ("", 0, 0)
    """Its stage, step and part, as of its last heartbeat."""
    heard_at: float = 0.0
    """By the service's clock, as `moved_at` is."""
    moved_at: float = 0.0


@dataclass(frozen=True)
class Cause:
    """Why a gang failed."""

    code: str
    message: str
    time: float
    may_be_an_effect: bool
    """Whether another rank's failure could have brought this one about."""
    traceback: str = ""
    rank: int | None = None


@dataclass(frozen=True)
class Gang:
    """Workers that start and end together: one that plans or prepares a job, or an attempt to train it."""

    name: str
    action: Literal["plan", "prepare", "train"]
    ranks: tuple[Rank, ...]
    order: Order = Order.RUN
    started: bool = False
    """Whether there is a train state, and so something to save."""
    planned: bool = False
    """Whether the job's plan is from this gang."""
    steps_remain: bool = False
    cause: Cause | None = None
    ending_since: float | None = None
    launched_at: float = 0.0
    first_step: int = 0
    leaves_for: tuple[str, str] | None = None
    """The code and sentence of a reason to leave that is no fault, such as preemption."""
    stops_for: tuple[str, str] = ("", "")
    """The code and sentence that the job shows once it has stopped."""

    def held_until(self, now: float) -> float:
        """Workers that have gone silent do not count as holding their hosts, since they may have ended."""
        heard = max(rank.heard_at for rank in self.ranks)
        return min(now, heard + _SILENT_SECONDS) if heard else now


@dataclass(frozen=True)
class Recovery:
    """What a job carries from one attempt to the next."""

    full_spec: Document | None = None
    """The prepared spec on all of its hosts. `Job.spec` is that of the last attempt, which may be smaller."""
    full_plan: JobPlan | None = None
    last_restart: tuple[str, str] | None = None
    """Its code and sentence, which the job shows while it runs."""
    last_nodes: tuple[str, ...] = ()
    """Between two attempts, the nodes of the one that has ended."""
    retries: int = 0
    """Since the last new checkpoint, as `setbacks` is."""
    setbacks: int = 0
    """All restarts that lost work, also those that cost no retry. They set the back-off."""
    suspects: tuple[str, ...] = ()
    """The node that was the first cause of each retry, or nothing."""
    suspected_at: float = 0.0
    saved_step: int = 0
    not_before: float = 0.0
    too_small: int = 0
    """The most hosts on which it was found not to fit."""
    smaller_hosts: tuple[int, ...] = ()
    """The counts of hosts that an elastic job can shrink to, of those up to `sizes_checked_to`."""
    sizes_checked_to: int = 0
    can_grow_since: float | None = None
    bytes_to_tokenize: int = 0
    """When its worker began on a corpus, at `tokenizing_since`."""
    tokenizing_since: float = 0.0
    links: tuple[MeasuredLink, ...] = ()
    """As of its submission or resume, so that no later check changes how an attempt is planned."""
    turns: tuple[float | None, float | None] = (None, None)
    """When its turn in the queue came: among the jobs within their quotas, and among those that borrow."""
    held_seconds: float = 0.0
    """For which its ended attempts held hosts, since it was submitted or resumed."""


@dataclass(frozen=True)
class Run:
    """A job's part in a sweep."""

    sweep: str
    index: int
    values: Document
    """By dotted key, what the sweep set in it."""
    program: int = 0
    """The index of the first run that has the same compiled step."""
    is_held: bool = False
    """Whether it waits for another run to compile that step."""
    rungs: int = 0
    """How many times it is compared with the others on its way to the end."""
    scores: tuple[float, ...] = ()
    """Its score at each rung that it has passed, or minus that for a reward."""
    first_step: int = 0
    """That of `checkpoint.start_from`, once an attempt has read it. The rungs divide the steps after it."""


@dataclass(frozen=True)
class Ended:
    """The fields of a job that a resume changes, as they were when it had ended."""

    state: State
    reason: str
    reason_code: str
    traceback: str
    requested: Document
    spec: Document
    directory: str
    source: str
    force: bool
    plan: JobPlan | None
    recovery: Recovery

    @classmethod
    def of(cls, job: "Job") -> "Ended":
        return cls(**{field.name: getattr(job, field.name) for field in dataclasses.fields(cls)})


@dataclass(frozen=True)
class Resume:
    """One whose attempt has not started. If it never does, the job goes back to `before`."""

    before: Ended
    described: Described | None = None
    """What its workers have reported, which is stored once the attempt has started."""
    placed: Placed | None = None


@dataclass(frozen=True)
class StoredCheckpoint:
    step: int
    path: str
    bytes: int
    damage: str = ""
    """One sentence, if it was found to be damaged."""
    eval_loss: float | None = None
    is_best: bool = False


@dataclass(frozen=True)
class Job:
    id: str
    requested: Document
    """What the user asked for, with each resume's changes."""
    spec: Document
    """The same with resources and paths resolved, and once it is prepared, with every choice made."""
    directory: str
    """`checkpoint.directory` with links followed, which is how two jobs are seen to share one.

    A script has none, so this is empty.
    """
    created_at: float
    queued_at: float
    """When it was submitted, was last resumed or passed a rung, which is its place in line."""
    state: State = State.PREPARING
    reason: str = ""
    reason_code: str = ""
    traceback: str = ""
    """Of the error in the user's code that failed it."""
    attempt: int = 0
    gangs: int = 0
    """How many gangs it has had, so that each has a name of its own."""
    gang: Gang | None = None
    from_step: int | None = None
    """The checkpoint that a resume asked for, until an attempt has started from it."""
    force: bool = False
    """Whether it goes ahead even if the planner says that it cannot fit."""
    plan: JobPlan | None = None
    recovery: Recovery = Recovery()
    source: str = ""
    """`checkpoint.start_from.path` with links followed, if it has one."""
    resume: Resume | None = None
    owner: str = FIRST_ADMIN
    run: Run | None = None
    step: int = 0
    held_out_since: int = 0
    """The step at which a resume last changed the held-out data. Losses up to there do not compare."""
    logged_step: int = 0
    """Like all that follows, the store takes it from the newest steps that count."""
    loss: float | None = None
    step_seconds: float | None = None
    eval_loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    initial_eval_loss: float | None = None
    best_eval_loss: float | None = None
    best_step: int | None = None

    @functools.cached_property
    def shown(self) -> "Job":
        """As users see it: without the changes of a resume that has not started, and without credentials."""
        job = self
        if self.resume:
            before = self.resume.before
            recovery = dataclasses.replace(self.recovery, full_spec=before.recovery.full_spec)
            settings = {name: getattr(before, name) for name in ("requested", "spec", "force", "plan")}
            job = dataclasses.replace(self, recovery=recovery, **settings)
        requested, spec = without_credentials([without_webhook(job.requested), job.spec])
        run = job.run and dataclasses.replace(job.run, values=without_credentials(job.run.values))
        return dataclasses.replace(job, requested=requested, spec=spec, run=run)

    @property
    def full_spec(self) -> Document:
        """At the size that it asked for, even while it runs on fewer hosts."""
        return self.recovery.full_spec or self.spec

    @property
    def needs_source(self) -> bool:
        """Whether it would read `checkpoint.start_from` if it started now."""
        return bool(self.source) and not self.state.ended and not self.recovery.saved_step

    @property
    def name(self) -> str:
        return self.spec["name"]

    @property
    def priority(self) -> int:
        return self.spec["priority"]

    @property
    def tags(self) -> list[str]:
        return self.spec.get("tags", [])

    @property
    def time_limit_hours(self) -> float | None:
        return self.spec.get("time_limit_hours")

    @functools.cached_property
    def chips(self) -> int:
        """Those that it holds now. A `cpu` host counts as one."""
        return sum(rank.chips or rank.cpus for rank in self.ranks)

    @functools.cached_property
    def request(self) -> str:
        """The queue tells waiting jobs for which this is the same apart only by their age and their turns."""
        sizes = self.full_spec["resources"], self.recovery.smaller_hosts, self.recovery.too_small
        return repr((self.owner, self.priority, self.is_script, self.state.value, *sizes))

    @property
    def until_step(self) -> int | None:
        """The step of a prepared run's next rung, where it saves and waits. None if it runs to its end."""
        if self.run is None or len(self.run.scores) >= self.run.rungs:
            return None
        first, every = self.run.first_step, self.spec["training"].get("eval_every_steps", 1)
        exact = first + (self.total_steps - first) / HALVING_FACTOR ** (self.run.rungs - len(self.run.scores))
        step = max(round(exact / every), first // every + 1) * every
        if step >= self.total_steps:  # A rung has an evaluation of its own.
            step = max(round(exact), first + 1)
        return step if step < self.total_steps else None

    @property
    def waits_for_sweep(self) -> bool:
        if self.run is None:
            return False
        return self.run.is_held or self.recovery.saved_step >= (self.until_step or math.inf)

    @functools.cached_property
    def is_elastic(self) -> bool:
        return "min_hosts" in self.spec["resources"] or "min_slices" in self.spec["resources"]

    @property
    def is_shrunk(self) -> bool:
        """Whether its last attempt has fewer hosts than it asked for."""
        return self.spec["resources"]["hosts"] < self.full_spec["resources"]["hosts"]

    @property
    def kind(self) -> str:
        return next(kind for kind in ("model", "task", "script") if kind in self.spec)

    @property
    def objective(self) -> str:
        """A model's `objective.kind`. A task or a script has none."""
        return self.spec.get("objective", {}).get("kind", "next_token") if "model" in self.spec else ""

    @property
    def has_rewards(self) -> bool:
        """Then its loss says little, and its evaluation loss is minus its reward."""
        return self.objective == "grpo"

    @property
    def reward(self) -> float | None:
        return self.metrics.get("reward") if self.has_rewards else None

    @property
    def is_script(self) -> bool:
        """A script has no steps and no checkpoints."""
        return "script" in self.spec

    @property
    def total_steps(self) -> int:
        """It is 0 for a script, and for a run of epochs until its data is prepared."""
        return 0 if self.is_script else self.spec["training"].get("steps", 0)

    @property
    def patience(self) -> int | None:
        return self.spec.get("training", {}).get("patience")

    @property
    def spec_to_submit(self) -> Document:
        """Without the steps that were counted from epochs, since a job file has only one of the two."""
        if "epochs" not in (training := self.spec.get("training", {})):
            return self.spec
        return self.spec | {"training": {key: value for key, value in training.items() if key != "steps"}}

    @property
    def checkpoint_directory(self) -> str:
        return "" if self.is_script else self.spec["checkpoint"]["directory"]

    @property
    def installs_packages(self) -> bool:
        return bool(self.spec["environment"]["pip"])

    @property
    def mode(self) -> str:
        return self.spec["parallelism"]["mode"]

    @property
    def mesh(self) -> dict[str, int]:
        """Empty while an axis is still to be chosen."""
        sizes = self.spec["parallelism"].get("mesh", {})
        return {} if -1 in sizes.values() else sizes

    @property
    def ranks(self) -> tuple[Rank, ...]:
        """Of the attempt that holds hosts now."""
        return self.gang.ranks if self.gang and self.gang.action == "train" else ()
