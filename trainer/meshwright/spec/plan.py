"""What the planner says of a job. Sizes are for one device, and times are for one step."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class _Value(BaseModel):
    # A plan is stored, and a reader passes over keys from a newer release.
    model_config = ConfigDict(frozen=True, extra="ignore")


class Setup(_Value):
    """One way to run the job."""

    mesh: dict[str, int]
    remat: str
    microbatch_size: int
    fits: bool
    peak_bytes: int
    step_seconds: float
    collective_bytes: int
    """What a device sends."""


class Alternative(Setup):
    why: str
    """A phrase on why it loses, such as `12% slower: it waits 0.3 s longer on collectives over tensor`."""


class Traffic(_Value):
    """All the collectives of one kind over the same mesh axes."""

    kind: str
    axes: tuple[str, ...]
    count: int
    bytes: int
    seconds: float


class PlannedLink(_Value):
    """The rate that a plan counts on for one kind of link."""

    where: str
    """`within hosts` or `between hosts`, and on TPUs `within slices` or `between slices`."""
    bytes_per_second: float
    """For one chip. A measured rate is what was reached, and any other is a peak."""
    source: str
    """`measured` by a check of the cluster, `given` in the user's own chip, or `published`."""
    measured_at: str | None = None
    """In UTC, such as `2026-03-01T09:30:00Z`."""
    over_tcp: bool = False


class JobPlan(Setup):
    """The chosen setup, or if nothing fits the one that comes nearest."""

    version: Literal[1] = 1
    accelerator: str
    devices: int
    limit_bytes: int | None
    """None for a chip whose memory is not known."""
    memory: dict[str, int]
    """By kind: parameters, optimizer, gradients, activations, temporaries, and on CPUs runtime.

    A job with a reference or a teacher also has `frozen`.
    """
    compute_seconds: float
    waiting_seconds: float
    """The time on collectives that compute does not hide. With `compute_seconds` it makes a step."""
    mfu: float | None
    tokens_per_second: float | None
    total_seconds: float
    """For the whole run. It is 0 for a run of `training.epochs` whose data is not prepared."""
    collectives: tuple[Traffic, ...]
    alternatives: tuple[Alternative, ...]
    notes: tuple[str, ...] = ()
    """Whole sentences: warnings, and for a job that does not fit, the smallest request that would."""
    compiled_peak_bytes: int | None = None
    compiled_fits: bool | None = None
    compiled_flops: float | None = None
    compiled_collective_bytes: int | None = None
    flops: float = 0.0
    """What a device computes, rematerialization included."""
    attention_kernel: str | None = None
    """None for a task that uses no attention of ours."""
    precision: str | None = None
    fastest_step_seconds: float | None = None
    slowest_step_seconds: float | None = None
    """On GPUs, the range around `step_seconds` in which published runs lie."""
    links: tuple[PlannedLink, ...] = ()
    """Empty on CPUs and on one chip."""
    sampling_bytes: int | None = None
    """What a device needs beside the train state to sample. `memory` has only what is beyond the step's."""
    compiled_sampling_bytes: int | None = None
