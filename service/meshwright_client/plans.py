"""A plan as the client returns it. Sizes are for one device, and times are for one step.

These mirror `meshwright.spec.plan`, which would make every command wait for pydantic to load.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

_Value = TypeVar("_Value", "Plan", "Alternative", "Traffic", "PlannedLink")


@dataclass(frozen=True)
class Setup:
    mesh: dict[str, int]
    remat: str
    microbatch_size: int
    fits: bool
    peak_bytes: int
    step_seconds: float
    collective_bytes: int
    """What a device sends."""


@dataclass(frozen=True)
class Alternative(Setup):
    why: str
    """Why it loses."""


@dataclass(frozen=True)
class Traffic:
    """All the collectives of one kind over the same mesh axes."""

    kind: str
    axes: tuple[str, ...]
    count: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class PlannedLink:
    """The rate that a plan counts on for one kind of link."""

    where: str
    """Such as "within hosts" or "between slices"."""
    bytes_per_second: float
    """For one chip. A measured rate is what was reached, and any other is a peak."""
    source: str
    """One of "measured", "given" (in your own chip) and "published"."""
    measured_at: str | None
    over_tcp: bool


@dataclass(frozen=True)
class Plan(Setup):
    """The chosen setup, or if nothing fits the one that comes nearest."""

    accelerator: str
    devices: int
    limit_bytes: int | None
    """None for a chip whose memory is not known."""
    memory: dict[str, int]
    """`peak_bytes` by kind."""
    flops: float
    compute_seconds: float
    waiting_seconds: float
    """The time on collectives that compute does not hide."""
    mfu: float | None
    tokens_per_second: float | None
    total_seconds: float
    """For the whole run. It is 0 for a run of `training.epochs` whose data is not prepared."""
    collectives: tuple[Traffic, ...]
    alternatives: tuple[Alternative, ...]
    notes: tuple[str, ...]
    """Warnings, and for a job that does not fit, the smallest request that would."""
    compiled_peak_bytes: int | None
    """Like the other compiled figures, None unless the step was compiled."""
    compiled_fits: bool | None
    compiled_flops: float | None
    compiled_collective_bytes: int | None
    attention_kernel: str | None = None
    """None for a task that uses no attention of ours."""
    precision: str | None = None
    fastest_step_seconds: float | None = None
    slowest_step_seconds: float | None = None
    """On GPUs, the range around `step_seconds` in which published runs lie."""
    links: tuple[PlannedLink, ...] = ()
    """Empty on CPUs and on one chip."""
    sampling_bytes: int | None = None
    """For `grpo`, what a device needs beside the train state to sample."""
    compiled_sampling_bytes: int | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Plan":
        """From a `JobPlan` as JSON's types."""
        return _build(
            cls,
            values,
            collectives=tuple(
                _build(Traffic, each, axes=tuple(each["axes"])) for each in values["collectives"]
            ),
            alternatives=tuple(_build(Alternative, each) for each in values["alternatives"]),
            notes=tuple(values.get("notes", ())),
            links=tuple(_build(PlannedLink, each) for each in values.get("links", ())),
        )

    def document(self) -> dict[str, Any]:
        """For JSON. The compiled figures are there only if they are known."""
        values = dataclasses.asdict(self).items()
        return {key: value for key, value in values if value is not None or not key.startswith("compiled_")}


def _build(kind: type[_Value], values: Mapping[str, Any], **parts: Any) -> _Value:
    given: dict[str, Any] = {field.name: values.get(field.name) for field in dataclasses.fields(kind)}
    return kind(**given | parts)
