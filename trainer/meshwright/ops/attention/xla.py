"""Attention in plain XLA, for CPUs and for what the fused kernels refuse."""

import jax
import jax.numpy as jnp


def attend(query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array) -> jax.Array:
    batch, length, heads, width = query.shape
    kv_heads = key.shape[2]
    query = (query * width**-0.5).reshape(batch, length, kv_heads, heads // kv_heads, width)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", query, key, preferred_element_type=jnp.float32)
    visible = jnp.tri(length, dtype=bool) & (segment_ids[:, :, None] == segment_ids[:, None, :])
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -1e30), axis=-1)
    mixed = jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(value.dtype), value)
    return mixed.reshape(batch, length, heads, width)
