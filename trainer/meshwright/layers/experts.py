"""A mixture of experts: the router, the experts that it chooses, and the shared ones."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshwright import ops
from meshwright.families import Experts
from meshwright.layers.layer import Context, Layer, within
from meshwright.layers.mlp import MLPLayer
from meshwright.ops.remat_names import ROUTES
from meshwright.ops.target import active_target
from meshwright.sharding import Weight

LOADS, PROBABILITIES = "loads", "probabilities"
"""The layer's sums, each `[batch, experts]`: the tokens that an expert got, and its softmax probabilities."""


class ExpertsLayer(Layer):
    part: Experts

    def __init__(self, part: Experts, weights: Mapping[str, Weight], lora_scale: float) -> None:
        super().__init__(part, weights, lora_scale)
        if part.shared:
            self.shared = MLPLayer(part.shared, within(weights, "shared"), lora_scale)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        part, target, is_real = self.part, active_target(), (context.segment_ids > 0)[..., None]
        logits = ops.contract_exactly(x, getattr(self, "router"))  # noqa: B009
        probabilities = jax.nn.softmax(logits)
        scores = jax.nn.sigmoid(logits) if part.has_bias else probabilities
        preferences = scores + self.weight("router_bias", scores) if part.has_bias else scores
        # On each device, since the compiler would gather the whole batch to sort it.
        spec = target.tokens_spec(x.shape[1])
        routes = target.on_each_device(
            functools.partial(_choose, part), [(jax.lax.stop_gradient(preferences), spec)], spec
        )
        routes = checkpoint_name(jnp.where(is_real, routes, -1), ROUTES)

        loads = (routes[..., None] == jnp.arange(part.count)).sum(axis=2, dtype=jnp.int32)
        context.sums[LOADS] = ops.sum_over_tokens(loads)
        context.sums[PROBABILITIES] = ops.sum_over_tokens(jnp.where(is_real, probabilities, 0))
        # A masked sum would do too, but the GPU compiler turns that into a gather on which it then aborts.
        chosen = jnp.take_along_axis(scores, jnp.maximum(routes, 0), axis=2, mode="promise_in_bounds")
        if part.normalizes:
            chosen /= jnp.where(is_real, chosen.sum(axis=2, keepdims=True) + 1e-20, 1)
        matrices = [ops.Matrices(self.matrix(name), self.factors(name)) for name in ("gate", "up", "down")]
        y = ops.mix_experts(x, routes, chosen * part.scale, matrices, self.lora_scale)
        return y + self.shared(x, context) if part.shared else y


def _choose(part: Experts, preferences: jax.Array) -> jax.Array:
    """From `[batch, sequence, experts]` to the numbers of each token's `active` experts."""
    if part.active_groups < part.groups:
        grouped = preferences.reshape(*preferences.shape[:2], part.groups, -1)
        best = jax.lax.top_k(grouped, min(2, grouped.shape[3]))[0].sum(axis=3)
        is_open = (jax.lax.top_k(best, part.active_groups)[1][..., None] == jnp.arange(part.groups)).any(
            axis=2
        )
        preferences = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(preferences.shape)
    return jax.lax.top_k(preferences, part.active)[1]
