"""Attention: within a row's documents in training, and over a cache of keys and values in sampling."""

import jax
import jax.numpy as jnp

from meshwright import ops
from meshwright.families import Attention
from meshwright.layers.layer import Context, Layer
from meshwright.sharding import constrain


class AttentionLayer(Layer):
    part: Attention

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        part = self.part

        def positioned(name: str) -> jax.Array:
            heads = self.normalize(f"{name}_norm", part.norm, self.project(name, x))
            return ops.rotate(heads, context.rotations[part.rotary]) if part.rotary else heads

        query, key, value = positioned("query"), positioned("key"), self.project("value", x)
        if part.query_scale != 1:
            query = (query.astype(jnp.float32) * part.query_scale).astype(query.dtype)
        if context.state is None:
            return self.project("output", ops.attend(query, key, value, context.segment_ids, part.window))
        start = (0, 0, context.positions[0, 0], 0, 0)
        keys, values = context.state = jax.lax.dynamic_update_slice(
            context.state, jnp.stack([key, value]), start
        )
        distance = context.positions[:, None, :, None] - jnp.arange(keys.shape[1])
        visible = (distance >= 0) & (distance < (part.window or keys.shape[1]))
        return self.project("output", jax.nn.dot_product_attention(query, keys, values, mask=visible))

    def empty_state(self, rows: int, length: int) -> jax.Array:
        cache = jnp.zeros((2, rows, length, self.part.kv_heads, self.part.head_width))
        return constrain(cache, None, None, None, "kv_heads", None)
