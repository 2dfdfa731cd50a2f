"""Attention: within a row's documents in training, and over a cache of keys and values in sampling."""

import jax
import jax.numpy as jnp

from meshwright import ops
from meshwright.families import Attention
from meshwright.layers.cache import Cache, split_by_heads
from meshwright.layers.group_cache import attend_in_groups
from meshwright.layers.layer import Context, Layer


class AttentionLayer(Layer):
    part: Attention
    takes_padding = shares_prompts = True

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        part = self.part

        def positioned(name: str) -> jax.Array:
            heads = self.normalize(f"{name}_norm", part.norm, self.project(name, x))
            return ops.rotate(heads, context.rotations[part.rotary]) if part.rotary else heads

        query, key, value = positioned("query"), positioned("key"), self.project("value", x)
        return self.project(
            "output", attend(scaled(query, part.query_scale), key, value, context, part.window)
        )

    def empty_state(self, rows: int, length: int) -> Cache:
        return Cache.empty(rows, length, self.part.heads, self.part.kv_heads, self.part.head_width)


def scaled(query: jax.Array, scale: float) -> jax.Array:
    return query if scale == 1 else (query.astype(jnp.float32) * scale).astype(query.dtype)


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, context: Context, window: int | None = None
) -> jax.Array:
    """`ops.attend`, or in sampling the same over the cache in `context.state`, which gains these tokens."""
    if context.branches is not None:
        return ops.attend_in_branches(query, key, value, context.branches, window)
    if context.state is None:
        return ops.attend(query, key, value, context.segment_ids, window)
    if context.seats is not None:
        attended, context.state = attend_in_groups(
            query, key, value, context.state, context.seats, context.positions[:, 0], context.start, window
        )
        return attended
    context.state = context.state.extended(context.start, key, value)
    keys, values = context.state.read()
    (rows, length, heads, width), (_, kv_heads, slots, _) = query.shape, keys.shape
    distance = context.start + jnp.arange(length)[:, None] - jnp.arange(slots)
    # A token's position says how far back its document goes. What lies before that is padding.
    reach = jnp.minimum(context.positions, (window or slots) - 1)
    visible = (distance >= 0) & (distance <= reach[:, :, None])
    # The queries that share a KV head are laid end to end, as one longer sequence.
    grouped = split_by_heads(query.swapaxes(1, 2).reshape(rows, kv_heads, -1, width))
    visible = jnp.tile(visible[:, None], (1, 1, heads // kv_heads, 1))
    scores = jnp.matmul(grouped, keys.mT, preferred_element_type=jnp.float32) * width**-0.5
    probabilities = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(values.dtype)
    mixed = jnp.matmul(probabilities, values, preferred_element_type=jnp.float32)
    return mixed.astype(query.dtype).reshape(rows, heads, length, width).swapaxes(1, 2)
