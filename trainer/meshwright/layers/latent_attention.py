"""Latent attention. The latents are projected up to whole heads, which then attend as any others do."""

import jax
import jax.numpy as jnp

from meshwright import ops
from meshwright.families import LatentAttention
from meshwright.layers.attention import attend, scaled
from meshwright.layers.cache import Cache
from meshwright.layers.layer import Context, Layer


class LatentAttentionLayer(Layer):
    part: LatentAttention
    takes_padding = shares_prompts = True

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        part = self.part

        def rotated(x: jax.Array) -> jax.Array:
            if part.is_interleaved:  # Queries and keys are reordered alike, so their products stay the same.
                x = x.reshape(*x.shape[:3], -1, 2).swapaxes(3, 4).reshape(x.shape)
            return ops.rotate(x, context.rotations[part.rotary])

        def padded(x: jax.Array) -> jax.Array:
            return jnp.pad(x, [(0, 0)] * 3 + [(0, part.padded_width - x.shape[3])])

        if part.query_rank:
            latent = self.normalize("query_norm", part.norm, self.project("query_down", x))
            query = self.project("query_up", latent)
        else:
            query = self.project("query", x)
        query, rotary_query = jnp.split(query, [part.head_width], axis=3)
        latent, rotary_key = jnp.split(self.project("kv_down", x), [part.kv_rank], axis=2)
        joined = self.project("kv_up", self.normalize("kv_norm", part.norm, latent))
        key, value = jnp.split(joined, [part.head_width], axis=3)

        # Unlike a broadcast, the sum gives the copies the same split over heads as the queries have.
        rotary_key = rotated(rotary_key[:, :, None]) + jnp.zeros_like(rotary_query)
        key = jnp.concatenate([key, rotary_key], axis=3)
        query = jnp.concatenate([query, rotated(rotary_query)], axis=3)
        query = scaled(query, part.query_scale * (part.padded_width / part.key_width) ** 0.5)
        attended = attend(padded(query), padded(key), padded(value), context)
        return self.project("output", attended[..., : part.value_width])

    def empty_state(self, rows: int, length: int) -> Cache:
        return Cache.empty(rows, length, self.part.heads, self.part.heads, self.part.padded_width)
