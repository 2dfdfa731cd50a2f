"""Group relative policy optimization (Shao et al., 2024), with each token weighed alike, as in DAPO."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from meshwright import ops
from meshwright.data import Batch
from meshwright.inference.groups import generation_bytes
from meshwright.layers import Decoder
from meshwright.objectives.annotator import Annotator, Attempt
from meshwright.objectives.forward import Forward
from meshwright.objectives.frozen import without_frozen
from meshwright.objectives.groups import Notes
from meshwright.objectives.objective import AnnotatedBatch, Objective
from meshwright.objectives.rollouts import Rollouts
from meshwright.spec import JobSpec
from meshwright.spec.objective import GrpoSpec
from meshwright.task.definition import Loss
from meshwright.task.traits import Answering

# A token that the reference finds far likelier would otherwise overflow the estimate of the divergence.
_LARGEST_LOG_RATIO = 20.0


class Grpo(GrpoSpec, Objective):
    """A row has one group. `groups.rows_of` makes the batch and its notes."""

    has_uneven_rows: ClassVar[bool] = True

    def loss(self, forward: Forward) -> Loss:
        notes: Notes = forward.notes
        weights, current = forward.batch.weights, forward.log_probabilities(self.temperature)
        old = jax.lax.stop_gradient(current)
        if notes.old is not None:
            old = jnp.where(notes.is_fresh[:, None], old, notes.old)
        ratio, advantages = jnp.exp(jnp.minimum(current - old, _LARGEST_LOG_RATIO)), notes.advantages
        high, low = 1 + (self.clip_high or self.clip), 1 - self.clip
        is_clipped = jnp.where(advantages > 0, ratio > high, (ratio < low) & (advantages < 0))
        losses = -advantages * jnp.where(is_clipped, jnp.clip(ratio, low, high), ratio)
        metrics = {} if notes.old is None else {"clipped_share": jnp.sum(weights * is_clipped)}
        if self.beta:
            reference = forward.reference().log_probabilities(self.temperature)
            gap = jnp.minimum(reference - current, _LARGEST_LOG_RATIO)
            # With the ratio, the estimate's gradient is that of the divergence itself.
            divergence = (jnp.expm1(gap) - gap) * ratio
            losses, metrics["kl"] = losses + self.beta * divergence, jnp.sum(weights * divergence)
        return Loss(jnp.sum(weights * losses), notes.counts.sum(), metrics)

    def branching(self, spec: JobSpec) -> ops.Branching:
        assert spec.data is not None
        return ops.Branching(self.group_size, spec.data.sequence_length - 1 + self.max_new_tokens)

    def padding_row(self, length: int) -> AnnotatedBatch:
        by_token = np.zeros(length, np.float32)
        notes = Notes(by_token, np.zeros((), np.float32), by_token if self.measures else None, np.bool(True))
        return AnnotatedBatch(Batch.padding(length), notes)

    @property
    def measures(self) -> bool:
        return self.steps_per_generation > 1

    def measure(self, model: Decoder, batch: Batch, branching: ops.Branching | None) -> jax.Array:
        return Forward.run(model, batch, None, branching).log_probabilities(self.temperature)

    def annotator(self, attempt: Attempt) -> Annotator:
        return Rollouts(attempt, self)

    def sampling(self, spec: JobSpec) -> Answering:
        assert spec.data is not None
        sizes = self.group_size, spec.data.sequence_length, self.max_new_tokens
        dtype = jnp.bfloat16 if spec.training.computes_in_bf16 else jnp.float32

        def bytes_for(model: Decoder, mesh: dict[str, int], prompts: int) -> int:
            return generation_bytes(without_frozen(model), mesh, prompts, *sizes, dtype)

        return Answering(spec.training.batch_size, self.prompts_at_once, bytes_for)

    def plan_notes(self) -> list[str]:
        return ["The step's time is for answers of the greatest length, and leaves out sampling and scoring."]
