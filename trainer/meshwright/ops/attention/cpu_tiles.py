"""Attention for long rows on CPUs: small tiles, a row at a time, so that documents never meet.

A row's tiles of queries each walk back only as far as their documents reach. No scores are kept.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from meshwright.ops.attention import tiled
from meshwright.ops.attention.cudnn import Visible

_Arrays = Sequence[jax.Array]

SHORT_ROW = 512
"""Up to this length, computing a few large blocks under a mask is quicker than skipping small ones."""


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array, window: int | None = None
) -> jax.Array:
    padded = tiled.padded_to(TILES.side(segment_ids.shape[1]), segment_ids)
    return _end_to_end(query, key, value, tiled.earliest_seen(padded, window)[:, :, None])


def attend_with_gaps(query: jax.Array, key: jax.Array, value: jax.Array, reach: jax.Array) -> jax.Array:
    """`reach` is `[batch, sequence, 3]`: a token's earliest key, and a range of keys that it passes over."""
    length = reach.shape[1]
    added = jnp.arange(length, length + -length % TILES.side(length), dtype=reach.dtype)
    alone = jnp.broadcast_to(added[:, None] * jnp.array([1, 0, 1]), (len(reach), len(added), 3))
    return _end_to_end(query, key, value, jnp.concatenate([reach, alone], axis=1))


def _end_to_end(query: jax.Array, key: jax.Array, value: jax.Array, reach: jax.Array) -> jax.Array:
    """The rows are laid end to end, since a walk over several would go as far back as any of them needs."""
    (rows, length), side = query.shape[:2], TILES.side(query.shape[1])
    reach += jnp.arange(rows, dtype=jnp.int32)[:, None, None] * reach.shape[1]
    reach = reach.reshape(1, -1, reach.shape[2])
    places = tiled.Places(reach[:, :, 0], None, reach[:, :, 1:] if reach.shape[2] > 1 else None)
    arrays = [tiled.padded_to(side, x).reshape(1, -1, *x.shape[2:]) for x in (query, key, value)]
    mixed = tiled.attend_in_tiles(TILES, side, tuple(arrays), places)
    return mixed.reshape(rows, -1, *query.shape[2:])[:, :length]


def _by_kv_head(tile: jax.Array, kv_heads: int) -> jax.Array:
    """`[1, side, heads, width]` as `[kv_heads, heads in a group * side, width]`."""
    return optimization_barrier(tile[0].swapaxes(0, 1).reshape(kv_heads, -1, tile.shape[3]))


def _by_token(tile: jax.Array, side: int) -> jax.Array:
    return tile.reshape(-1, side, tile.shape[2]).swapaxes(0, 1)[None]


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _scores(query: jax.Array, key: jax.Array, visible: Visible) -> jax.Array:
    assert visible.mask is not None
    mask = jnp.tril(visible.mask) if visible.is_causal else visible.mask
    mask = jnp.tile(mask, (1, query.shape[1] // key.shape[1], 1))
    return jnp.where(mask, _product(query, key.mT) * query.shape[2] ** -0.5, -1e30)


def _forward(arrays: _Arrays, visible: Visible) -> tuple[jax.Array, jax.Array]:
    _, side, kv_heads, _ = arrays[1].shape
    query, key, value = (_by_kv_head(x, kv_heads) for x in arrays)
    scores = _scores(query, key, visible)
    peak = scores.max(axis=-1, keepdims=True)
    exponentials = optimization_barrier(jnp.exp(scores - peak).astype(value.dtype))
    total = exponentials.sum(axis=-1, keepdims=True, dtype=jnp.float32)
    return _by_token(_product(exponentials, value) / total, side), (jnp.log(total) + peak).reshape(
        1, -1, side
    )


def _backward(
    arrays: _Arrays, visible: Visible, mixed: jax.Array, log_sums: jax.Array, cotangent: jax.Array
) -> _Arrays:
    _, side, kv_heads, width = arrays[1].shape
    query, key, value, mixed, cotangent = (_by_kv_head(x, kv_heads) for x in (*arrays, mixed, cotangent))
    probabilities = jnp.exp(_scores(query, key, visible) - log_sums.reshape(kv_heads, -1, 1))
    probabilities = optimization_barrier(probabilities.astype(value.dtype))
    mean = (cotangent.astype(jnp.float32) * mixed).sum(axis=-1, keepdims=True)
    d_scores = probabilities * (_product(cotangent, value.mT) - mean) * width**-0.5
    d_scores = optimization_barrier(d_scores.astype(key.dtype))
    # The small operands are the ones to transpose, as in `ops.cpu`.
    d_key = _product(optimization_barrier(query.mT), d_scores).mT
    d_value = _product(optimization_barrier(cotangent.mT), probabilities).mT
    return [_by_token(x, side) for x in (_product(d_scores, key), d_key, d_value)]


TILES = tiled.Tiles(128, _forward, _backward)
