"""What an objective does on the hosts before each step, such as sampling the answers to train on."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meshwright.data import Batch, Splits
from meshwright.data.rows import Rows
from meshwright.events import Event, Report
from meshwright.inference.placement import Compile
from meshwright.layers import Decoder
from meshwright.ops import Target
from meshwright.spec import ResolvedJob
from meshwright.task.definition import Loss


@dataclass(frozen=True)
class Attempt:
    """What training gives an annotator."""

    spec: ResolvedJob
    splits: Splits
    rows_of: Callable[[int], list[int]]
    """From a step to the numbers of its rows in `splits.train`."""
    saved: bytes | None
    """What `Annotator.save` gave for the checkpoint that the attempt goes on from."""
    model: Decoder
    """It has only shapes and shardings."""
    sampling_target: Target
    prompts_at_once: int
    """How many fit on all the devices together, for an objective that samples."""
    compile: Compile
    measure: Callable[[Decoder, Batch], np.ndarray] | None
    """Runs `Objective.measure` on a batch that the host holds. Every host gets all the rows' results."""
    place: Callable[[Any], Any]
    """Puts a batch that every host holds on the devices."""
    report: Report


@dataclass(frozen=True)
class Annotated:
    """A step's batch, with what is logged about it."""

    batch: Any
    metrics: Mapping[str, float] = field(default_factory=dict)
    tokens: int | None = None
    """How many were worked on, if that is not the size of the batch. The same holds for `flops`."""
    flops: float | None = None
    events: tuple[Event, ...] = ()
    """They are reported if the step is logged."""


class Annotator(abc.ABC):
    """Every host makes one, and makes the same calls. No step is running during a call."""

    evaluate: Callable[[Decoder, Rows], Loss] | None = None
    """Gives the sums for one held-out source. Without it, the loss runs on what `for_evaluation` gives."""

    @abc.abstractmethod
    def for_step(self, step: int, model: Decoder, batch: Batch) -> Annotated:
        """It must depend only on the weights, the job, the step and what `save` keeps."""

    def for_evaluation(self, model: Decoder, batch: Batch) -> Any:
        return batch

    @abc.abstractmethod
    def save(self) -> bytes:
        """What a checkpoint keeps, so that a restart gives the same batches."""

    def close(self) -> None:  # noqa: B027
        """Called at the end of the attempt."""


def forward_share(model: Decoder) -> float:
    """The forward pass's share of the FLOPs of training. A frozen matrix has no gradient to compute."""
    return 1 / 2 if model.architecture.config.lora else 1 / 3
