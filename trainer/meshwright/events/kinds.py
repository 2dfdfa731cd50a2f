"""The events that workers send. "The lead" is JAX's process 0, which on TPUs need not be rank 0."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any


class FailureCode(StrEnum):
    BAD_INPUT = "bad_input"
    WRONG_DEVICES = "wrong_devices"
    WRONG_KERNEL = "wrong_kernel"
    BROKEN_INSTALLATION = "broken_installation"
    NOT_FINITE = "not_finite"
    DOES_NOT_FIT = "does_not_fit"
    OUT_OF_MEMORY = "out_of_memory"
    CHECKPOINT = "checkpoint_error"
    STORAGE = "storage_error"
    """Checkpoints or data cannot be reached or written for now. Unlike the others, it may be transient."""
    USER_ERROR = "user_error"
    INTERRUPTED = "interrupted"
    WORKER_ERROR = "worker_error"


@dataclass(frozen=True)
class Prepared:
    """The inputs are good, and this is the job with every choice made. From `prepare`, and from the lead."""

    spec: dict[str, Any]


@dataclass(frozen=True)
class Planned:
    """A `JobPlan`, as JSON's types. From `plan`, and before `Prepared` where the planner was asked."""

    plan: dict[str, Any]


@dataclass(frozen=True)
class Tokenizing:
    """How many bytes of the files in `key`, such as `data.train`, are in the cache. From the lead."""

    key: str
    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Described:
    """What the job's prepared data holds. From `prepare`. The first counts are of all training sources."""

    documents: int
    rows: int
    tokens: int
    trained_tokens: int
    steps_per_epoch: int
    sequence_length: int
    padding: float
    """The share of the rows' places that hold no token."""
    sources: list[dict[str, Any]]
    """Each has a `key` and a `path`, the first four counts and `padding`, and percentiles in `lengths`."""
    held_out_in_training: int
    """How many held-out documents are training documents too."""
    notices: list[str]
    examples: list[list[tuple[str, bool]]]
    """The first few, as stretches of text, each with whether it is trained on. Long ones are shortened."""

    def __post_init__(self) -> None:
        # JSON gives the pairs back as lists.
        object.__setattr__(self, "examples", [[(a, b) for a, b in example] for example in self.examples])


@dataclass(frozen=True)
class Placed:
    """The mesh, and how each array is sharded over it. From the lead, before `Started`."""

    mesh: dict[str, int]
    processes: list[int]
    """JAX's process index of each device, with the mesh's last axis moving fastest."""
    arrays: list[dict[str, Any]]
    """Each has a `name`, `shape` and `bytes`, and in `axes` the mesh axes that split each dimension."""


@dataclass(frozen=True)
class Started:
    """The state is on the devices as of `step`, which is 0 for a new run. From the lead."""

    step: int
    is_borrowed: bool = False
    """Whether the state comes from another run's checkpoint, since the job's own directory has none."""


@dataclass(frozen=True)
class Step:
    """A logged step, counted from 1. From the lead."""

    step: int
    loss: float
    learning_rate: float
    """NaN where a task's optimizer has a schedule of its own."""
    gradient_norm: float
    tokens_per_second: float
    mfu: float | None = None
    eval_loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """A task's own metrics. After an evaluation, each is also there as `eval_NAME`."""
    step_seconds: float | None = None
    """The mean time of a step since the last logged one, without pauses to evaluate or save."""
    memory_bytes: int | None = None
    """The most that any of the lead's chips has held. On CPU, a device's share of what its process holds."""
    expert_imbalance: dict[int, float] = field(default_factory=dict)
    """By the number of each layer with experts: the busiest one's tokens in this step, over the mean."""


@dataclass(frozen=True)
class Evaluated:
    """The evaluation before a run's first update. Later ones are in a `Step`. From the lead."""

    eval_loss: float | None
    """None for a task that has a hook and no held-out rows."""
    metrics: dict[str, float] = field(default_factory=dict)
    """With the names that they have in a `Step`."""


@dataclass(frozen=True)
class HeldOutSince:
    """Only the evaluations after `step` were on the present held-out data. From the lead, after `Started`.

    An attempt does not report it if that holds for all of them. If it reports two, the second counts.
    """

    step: int


@dataclass(frozen=True)
class Sampled:
    """The answers to `training.sample_prompts` at an evaluation, even that of step 0. From the lead."""

    step: int
    prompts: list[str]
    answers: list[str]


@dataclass(frozen=True)
class ScoredSample:
    """An answer that the model gave in training, and what the reward functions made of it."""

    prompt: str
    answer: str
    scores: dict[str, float | None]
    """By the name of each function, unweighted. None where it does not apply."""
    reward: float
    """NaN if no function applies."""
    advantage: float
    is_cut_off: bool


@dataclass(frozen=True)
class Scored:
    """Some of a logged step's answers, with those to one prompt together. From the lead, after that `Step`.

    It is large, so whatever holds a few may drop the oldest.
    """

    step: int
    samples: list[ScoredSample]

    def __post_init__(self) -> None:
        # JSON gives the samples back as dictionaries, in which a newer worker may have more keys.
        given: list[Any] = self.samples
        names = [each.name for each in fields(ScoredSample)]
        samples = [ScoredSample(*(x[name] for name in names)) if isinstance(x, dict) else x for x in given]
        object.__setattr__(self, "samples", samples)

    def groups(self) -> list[list[ScoredSample]]:
        """The answers to each prompt, with the best first and those with no reward last."""
        return [
            sorted(group, key=lambda sample: math.inf if math.isnan(sample.reward) else -sample.reward)
            for _, group in itertools.groupby(self.samples, lambda sample: sample.prompt)
        ]


@dataclass(frozen=True)
class ExpertLoads:
    """The tokens that each expert got in a logged step. From the lead, after that `Step`.

    It is large, so whatever holds one may drop it for a newer one.
    """

    step: int
    layers: list[int]
    """The numbers of the layers that have experts, counted from 0."""
    tokens: list[list[int]]
    """`[layers, experts]`. A token counts once for each expert that it went to."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint is committed, and only those at the steps in `kept` remain. From the lead."""

    step: int
    path: str
    bytes: int
    kept: list[int]
    best: int | None = None
    """Of those, the step with the lowest evaluation loss, if any was evaluated."""


@dataclass(frozen=True)
class Progress:
    """A heartbeat, with the main thread's last mark. From every rank."""

    stage: str
    step: int
    part: int = 0
    preempted: bool = False
    """Whether a signal has told it to leave."""
    spent: dict[str, float] = field(default_factory=dict)
    """The seconds in each stage so far."""
    step_seconds: float = 0.0
    """The mean time of the worker's recent steps."""
    host_seconds: float = 0.0
    """The part of `step_seconds` not spent waiting for the devices, or through them for other ranks."""
    process: int | None = None
    """The worker's `jax.process_index()`."""


@dataclass(frozen=True)
class Result:
    """What a script returned, as JSON's types. From the lead, before `Finished`."""

    value: Any


@dataclass(frozen=True)
class Notice:
    """A sentence that the user should see."""

    text: str


@dataclass(frozen=True)
class Finished:
    """The state at `step` is saved. `stopped` means that the run is to go on. From every rank.

    A run that `training.patience` ends is not stopped, though its `step` is before the last.
    """

    step: int
    stopped: bool


@dataclass(frozen=True)
class Failed:
    """One line on why this worker gives up. `code` is a `FailureCode`, or a newer worker's own."""

    code: str
    message: str
    traceback: str = ""
    """The traceback, if the error was in the user's code."""


@dataclass(frozen=True)
class Output:
    """A line that the worker printed."""

    text: str


@dataclass(frozen=True)
class Exited:
    """The process has ended, so this is its last event. A negative status is a signal."""

    status: int


Event = (
    Prepared
    | Planned
    | Tokenizing
    | Described
    | Placed
    | Started
    | Step
    | Evaluated
    | HeldOutSince
    | Sampled
    | Scored
    | ExpertLoads
    | Saved
    | Progress
    | Result
    | Notice
    | Finished
    | Failed
    | Output
    | Exited
)
Report = Callable[[Event], None]
