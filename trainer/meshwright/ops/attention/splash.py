"""Splash attention, the block-sparse Pallas kernel for TPUs."""

import math

import jax
import jax.numpy as jnp

from meshwright.ops.attention.documents import document_numbers

_LANES = 128
_LARGEST_BLOCK = 512


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array,
    window: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    # Pallas takes a second to import, which jobs on other chips need not pay.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, width = query.shape
    # Padding comes after every real token, so the causal mask hides it.
    padding = -length % _LANES
    padded = length + padding
    block = math.gcd(padded, _LARGEST_BLOCK)
    shape = (padded, padded)
    mask = splash.LocalMask(shape, (window - 1, 0), 0) if window else splash.CausalMask(shape)
    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        head_shards=1,
        q_seq_shards=1,
        interpret=interpret,
    )

    def heads_first(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))).swapaxes(1, 2)

    segments = jnp.pad(document_numbers(segment_ids), ((0, 0), (0, padding)))
    mixed = jax.vmap(kernel)(
        heads_first(query * width**-0.5),
        heads_first(key),
        heads_first(value),
        splash.SegmentIds(q=segments, kv=segments),
    )
    return mixed.swapaxes(1, 2)[:, :length]
