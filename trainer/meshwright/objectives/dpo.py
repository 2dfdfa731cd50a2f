"""Direct preference optimization (Rafailov et al., 2023), and its variants."""

import jax
import jax.numpy as jnp
import numpy as np

from meshwright import ops
from meshwright.data import Batch
from meshwright.data.rows import MOST_GROUPS
from meshwright.layers import Decoder
from meshwright.objectives.annotator import Annotator, Attempt
from meshwright.objectives.forward import Forward
from meshwright.objectives.frozen import reference_of
from meshwright.objectives.objective import AnnotatedBatch, Objective
from meshwright.objectives.row_cache import RowCache
from meshwright.spec.objective import DpoSpec
from meshwright.task.definition import Loss


class Dpo(DpoSpec, Objective):
    """A batch's notes are the reference's log-probability of each answer, `[batch, pairs, 2]`."""

    def loss(self, forward: Forward) -> Loss:
        lengths = forward.sum_by_answer(forward.batch.weights)
        log_ratios = forward.sum_by_answer(forward.log_probabilities()) - forward.notes
        is_averaged = self.variant in ("ipo", "length_normalized")
        scores = log_ratios / jnp.maximum(lengths, 1) if is_averaged else log_ratios
        chosen, rejected = self.beta * log_ratios[..., 0], self.beta * log_ratios[..., 1]

        def over_pairs(values: jax.Array) -> jax.Array:
            return jnp.where(lengths[..., 0] > 0, values, 0).sum(dtype=jnp.float32)

        metrics = {
            "margin": over_pairs(chosen - rejected),
            "accuracy": over_pairs(chosen > rejected),
            "chosen_reward": over_pairs(chosen),
            "rejected_reward": over_pairs(rejected),
        }
        losses = self._pair_loss(scores[..., 0] - scores[..., 1])
        return Loss(over_pairs(losses), over_pairs(jnp.ones_like(losses)), metrics)

    def _pair_loss(self, difference: jax.Array) -> jax.Array:
        if self.variant == "ipo":
            return (difference - 1 / (2 * self.beta)) ** 2
        noise, logits = self.label_smoothing, self.beta * difference
        right, flipped = jax.nn.softplus(-logits), jax.nn.softplus(logits)
        if self.variant == "robust":  # An unbiased estimate of the loss on the true labels.
            return ((1 - noise) * right - noise * flipped) / (1 - 2 * noise)
        return (1 - noise) * right + noise * flipped

    def padding_row(self, length: int) -> AnnotatedBatch:
        return AnnotatedBatch(Batch.padding(length), np.zeros((MOST_GROUPS, 2), np.float32))

    @property
    def measures(self) -> bool:
        return True

    def measure(self, model: Decoder, batch: Batch, branching: ops.Branching | None) -> jax.Array:
        forward = Forward.run(reference_of(model), batch, None, branching)
        return forward.sum_by_answer(forward.log_probabilities())

    def annotator(self, attempt: Attempt) -> Annotator:
        return RowCache(attempt, (MOST_GROUPS, 2))

    def plan_notes(self) -> list[str]:
        return [
            "The step's time leaves out the reference's forward pass, which each row gets once, in the "
            "first epoch."
        ]
