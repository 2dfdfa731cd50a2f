"""What an objective is: its keys, what a batch holds, and the loss on it."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from meshwright import ops
from meshwright.data import Batch
from meshwright.layers import Decoder
from meshwright.objectives.annotator import Annotator, Attempt
from meshwright.objectives.balance import balanced
from meshwright.objectives.forward import Forward
from meshwright.spec import JobSpec
from meshwright.spec.objective import ObjectiveKeys
from meshwright.task.definition import Loss, as_loss
from meshwright.task.traits import Answering


class AnnotatedBatch(NamedTuple):
    """Rows, with what had to be computed for them before their step."""

    rows: Batch
    notes: Any


class Objective(ObjectiveKeys):
    """The base of an `objective.kind`. A subclass's fields are the job's keys under `objective`.

    docs/guides/post-training.md has an example.
    """

    has_uneven_rows: ClassVar[bool] = False
    """As in `Traits`."""
    eval_basis: ClassVar[str] = "loss"
    """The metric whose mean `eval_metrics` gets as `loss`."""

    @abc.abstractmethod
    def loss(self, forward: Forward) -> Loss:
        """Sums over the batch. No row's part may depend on another row."""

    def eval_metrics(self, loss: float, bytes_per_token: float | None) -> dict[str, float]:
        """Further metrics that follow from the evaluation loss."""
        return {}

    def branching(self, spec: JobSpec) -> ops.Branching | None:
        """How answers share their prompts in the job's rows, if they do."""
        return ops.Branching(2, spec.row_length) if self.records == "pairs" else None

    def annotator(self, attempt: Attempt) -> Annotator:
        """Only for an objective whose `padding_row` is an `AnnotatedBatch`."""
        raise NotImplementedError

    @property
    def measures(self) -> bool:
        """Whether its annotator calls `measure`."""
        return False

    def measure(self, model: Decoder, batch: Batch, branching: ops.Branching | None) -> jax.Array:
        """An array for each row, which is computed outside the step and has no gradient."""
        raise NotImplementedError

    def sampling(self, spec: JobSpec) -> Answering | None:
        """For `Traits.sampling`."""
        return None

    def plan_notes(self) -> list[str]:
        """What a plan must say about the work outside the step."""
        return []

    def padding_row(self, length: int) -> Batch | AnnotatedBatch:
        """An empty row of what the step takes. It gives a batch's shapes and types."""
        return Batch.padding(length)

    def frozen_flops(self, spec: JobSpec, batch: Batch | None) -> Any:
        """What the frozen models' passes add to a row's FLOPs in the step."""
        return 0

    def batch_loss(
        self,
        model: Decoder,
        batch: Batch | AnnotatedBatch,
        keys: jax.Array | None,
        whole: Any = None,
        *,
        branching: ops.Branching | None = None,
    ) -> Loss:
        """Evaluation passes no keys. A microbatch may get the whole batch's tallies."""
        rows, notes = batch if isinstance(batch, AnnotatedBatch) else (batch, None)
        forward = Forward.run(model, rows, keys, branching, notes)
        loss = as_loss(self.loss(forward), "Objective.loss")
        if keys is None:
            return loss
        return balanced(model.architecture, loss, forward.sums, jnp.reshape(loss.count, 1), whole)
