"""SimPO (Meng et al., 2024): preferences by each answer's mean log-probability, with no reference."""

import jax
import jax.numpy as jnp

import meshwright as mw


class SimPO(mw.Objective):
    records = "pairs"

    beta: float = 2.0
    margin: float = 0.5

    def loss(self, forward: mw.Forward) -> mw.Loss:
        lengths = forward.sum_by_answer(forward.batch.weights)  # [batch, pairs, 2]
        means = forward.sum_by_answer(forward.log_probabilities()) / jnp.maximum(lengths, 1)
        lead, is_pair = self.beta * (means[..., 0] - means[..., 1]), lengths[..., 0] > 0
        total = jnp.sum(is_pair * jax.nn.softplus(self.margin - lead))
        return mw.Loss(total, is_pair.sum(), {"accuracy": jnp.sum(is_pair & (lead > 0))})
