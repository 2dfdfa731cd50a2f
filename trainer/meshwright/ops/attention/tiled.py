"""Attention in square tiles of scores, one at a time, so that its memory is linear in the length.

It is for the GPUs and sizes that the packed layout does not take. Each tile of queries walks back over the
tiles of keys, as far as its documents and the window reach. cuDNN computes a tile under a mask where it can,
and XLA otherwise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshwright.ops.attention import cudnn
from meshwright.ops.attention.cudnn import Visible
from meshwright.ops.attention.documents import document_starts
from meshwright.ops.remat_names import ATTENDED

_Arrays = Sequence[jax.Array]

_ALIGNMENT = 64


class Tiles(NamedTuple):
    """How one tile is computed. The functions have the signatures of `cudnn.forward` and `backward`."""

    longest_side: int
    forward: Callable[[_Arrays, Visible], tuple[jax.Array, jax.Array]]
    backward: Callable[[_Arrays, Visible, jax.Array, jax.Array, jax.Array], _Arrays]

    def side(self, length: int) -> int:
        count = -(-length // self.longest_side)
        return -(-length // (count * _ALIGNMENT)) * _ALIGNMENT

    def visited_share(self, length: int, window: int | None) -> float:
        """The share of all pairs of tokens whose score is computed, if the row is one document."""
        side = self.side(length)
        reach = -(-((window or length) - 1) // side)
        return sum(min(index, reach) + 1 for index in range(-(-length // side))) * side**2 / length**2


def attend(
    tiles: Tiles,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array,
    window: int | None = None,
) -> jax.Array:
    length = query.shape[1]
    side = tiles.side(length)
    padded = functools.partial(padded_to, side)
    places = Places(earliest_seen(padded(segment_ids), window), None)
    return attend_in_tiles(tiles, side, (padded(query), padded(key), padded(value)), places)[:, :length]


def padded_to(side: int, array: jax.Array) -> jax.Array:
    """Padding comes after every real token, so the causal mask hides it."""
    return jnp.pad(array, [(0, 0), (0, -array.shape[1] % side)] + [(0, 0)] * (array.ndim - 2))


def earliest_seen(segment_ids: jax.Array, window: int | None) -> jax.Array:
    """For each token, the position of the first token that it sees."""
    places = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
    starts = jnp.where(document_starts(segment_ids), places, 0)
    return jnp.maximum(jax.lax.cummax(starts, axis=1), places + 1 - (window or len(places)))


class Places(NamedTuple):
    """Where the queries lie among the keys."""

    earliest: jax.Array
    """`earliest_seen`, for each query."""
    first_tile: jax.Array | None
    """The tile of keys that has the same tokens as the first tile of queries. None for a whole row."""
    gaps: jax.Array | None = None
    """`[batch, sequence, 2]`: the start and end of a range of earlier keys that each query does not see."""


class _Walk(NamedTuple):
    side: int
    earliest: jax.Array
    first_tile: jax.Array | None
    gaps: jax.Array | None

    def diagonal(self, own: Any) -> Any:
        return own if self.first_tile is None else self.first_tile + own

    def tile(self, array: jax.Array, index: Any) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(array, index * self.side, self.side, axis=1)

    def put(self, array: jax.Array, index: Any, tile: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(array, tile.astype(array.dtype), index * self.side, axis=1)

    def operands(self, arrays: _Arrays, own: Any, seen: Any, is_diagonal: bool) -> tuple[_Arrays, Visible]:
        """The operands and the mask for the queries in tile `own` and the keys in tile `seen`."""
        query, key, value = arrays
        tiles = self.tile(query, own), self.tile(key, seen), self.tile(value, seen)
        return tiles, Visible(is_causal=is_diagonal, mask=self.mask(own, seen))

    def mask(self, own: Any, seen: Any) -> jax.Array:
        keys = seen * self.side + jnp.arange(self.side)
        mask = keys >= self.tile(self.earliest, own)[:, :, None]
        if self.gaps is None:
            return mask
        gaps = self.tile(self.gaps, own)
        return mask & ((keys < gaps[:, :, :1]) | (keys >= gaps[:, :, 1:]))

    def sees_any(self, own: Any, seen: Any) -> jax.Array:
        if self.gaps is None:
            return (self.tile(self.earliest, own) < (seen + 1) * self.side)[:, :, None]
        return self.mask(own, seen).any(axis=2, keepdims=True)

    def over_queries(self, visit: Callable[[Any, Any], Any], start: Any) -> Any:
        return jax.lax.fori_loop(0, self.earliest.shape[1] // self.side, visit, start)

    def over_earlier_keys(self, own: Any, visit: Callable[[Any, Any], Any], start: Any) -> Any:
        if self.first_tile is None and self.earliest.shape[1] == self.side:
            return start
        first = self.tile(self.earliest, own).min() // self.side
        if self.gaps is None:
            return jax.lax.fori_loop(first, self.diagonal(own), visit, start)
        # The tiles that lie in every query's gap are passed over.
        gaps = self.tile(self.gaps, own)
        gap = jnp.maximum(-(-gaps[:, :, 0].max() // self.side), first)
        count = jnp.maximum(gaps[:, :, 1].min() // self.side - gap, 0)
        return jax.lax.fori_loop(
            first, self.diagonal(own) - count, lambda seen, x: visit(seen + count * (seen >= gap), x), start
        )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend_in_tiles(tiles: Tiles, side: int, arrays: _Arrays, places: Places) -> jax.Array:
    """`arrays` are the query, key and value, whose lengths are multiples of `side`."""
    return _forward(tiles, side, arrays, places)[0]


def _forward(tiles: Tiles, side: int, arrays: _Arrays, places: Places) -> tuple[jax.Array, tuple]:
    walk = _Walk(side, *places)

    def mix(own: Any, seen: Any, is_diagonal: bool) -> tuple[jax.Array, jax.Array]:
        mixed, log_sums = tiles.forward(*walk.operands(arrays, own, seen, is_diagonal))
        # What a kernel gives for a query that sees none of the tile's keys may be anything.
        sees_any = walk.sees_any(own, seen)
        mixed = jnp.where(sees_any[..., None], mixed, 0).astype(jnp.float32)
        return mixed, jnp.where(sees_any, log_sums.swapaxes(1, 2), -jnp.inf)

    def visit(own: Any, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        def merge(seen: Any, before: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            parts = before, mix(own, seen, False)
            total = jnp.logaddexp(parts[0][1], parts[1][1])
            first, second = (mixed * jnp.exp(log_sums - total)[..., None] for mixed, log_sums in parts)
            return first + second, total

        mixed, log_sums = walk.over_earlier_keys(own, merge, mix(own, walk.diagonal(own), True))
        return walk.put(results[0], own, mixed), walk.put(results[1], own, log_sums)

    query = arrays[0]
    mixed, log_sums = walk.over_queries(
        visit, (jnp.zeros_like(query), jnp.zeros_like(query[..., 0], jnp.float32))
    )
    mixed, log_sums = checkpoint_name(mixed, ATTENDED), checkpoint_name(log_sums, ATTENDED)
    return mixed, (arrays, places, mixed, log_sums)


def _backward(tiles: Tiles, side: int, saved: tuple, cotangent: jax.Array) -> tuple:
    arrays, places, *results = saved
    walk = _Walk(side, *places)

    def visit(own: Any, gradients: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        mixed, log_sums, own_cotangent = (walk.tile(array, own) for array in (*results, cotangent))

        # With the whole softmax's sum and result, a tile's gradients are its exact share.
        def add(seen: Any, sums: tuple[Any, ...], is_diagonal: bool = False) -> tuple[jax.Array, ...]:
            operands = walk.operands(arrays, own, seen, is_diagonal)
            d_query, *shares = tiles.backward(*operands, mixed, log_sums.swapaxes(1, 2), own_cotangent)
            pairs = zip(sums[1:], shares, strict=True)
            others = (walk.put(total, seen, walk.tile(total, seen) + share) for total, share in pairs)
            return sums[0] + d_query.astype(jnp.float32), *others

        on_diagonal = add(walk.diagonal(own), (0, *gradients[1:]), True)
        d_query, *others = walk.over_earlier_keys(own, add, on_diagonal)
        return walk.put(gradients[0], own, d_query), *others

    query, key, value = arrays
    zeros = jnp.zeros_like(query), jnp.zeros_like(key, jnp.float32), jnp.zeros_like(value, jnp.float32)
    return tuple(gradient.astype(query.dtype) for gradient in walk.over_queries(visit, zeros)), None


attend_in_tiles.defvjp(_forward, _backward)


def _product(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """The letters are batch, KV head, head in its group, query, key and width."""
    return jnp.einsum(formula, left, right, preferred_element_type=jnp.float32)


def _grouped(array: jax.Array, key: jax.Array) -> jax.Array:
    return array.reshape(*array.shape[:2], key.shape[2], -1, array.shape[3])


def _scores(query: jax.Array, key: jax.Array, visible: Visible) -> jax.Array:
    assert visible.mask is not None
    mask = jnp.tril(visible.mask) if visible.is_causal else visible.mask
    scores = _product("bqhgw,bkhw->bhgqk", _grouped(query, key), key) * query.shape[3] ** -0.5
    return jnp.where(mask[:, None, None], scores, -1e30)


def _xla_forward(arrays: _Arrays, visible: Visible) -> tuple[jax.Array, jax.Array]:
    query, key, value = arrays
    scores = _scores(query, key, visible)
    log_sums = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    mixed = _product("bhgqk,bkhw->bqhgw", jnp.exp(scores - log_sums).astype(value.dtype), value)
    return mixed.reshape(query.shape), log_sums.reshape(len(query), query.shape[2], -1)


def _xla_backward(
    arrays: _Arrays, visible: Visible, mixed: jax.Array, log_sums: jax.Array, cotangent: jax.Array
) -> _Arrays:
    query, key, value = arrays
    scores, cotangent = _scores(query, key, visible), _grouped(cotangent, key)
    probabilities = jnp.exp(scores - log_sums.reshape(*scores.shape[:-1], 1))
    mean = _product("bqhgw,bqhgw->bhgq", cotangent, _grouped(mixed, key))[..., None]
    d_scores = probabilities * (_product("bqhgw,bkhw->bhgqk", cotangent, value) - mean)
    d_scores = (d_scores * query.shape[3] ** -0.5).astype(query.dtype)
    return (
        _product("bhgqk,bkhw->bqhgw", d_scores, key).reshape(query.shape),
        _product("bhgqk,bqhgw->bkhw", d_scores, _grouped(query, key)),
        _product("bhgqk,bqhgw->bkhw", probabilities.astype(value.dtype), cotangent),
    )


BY_CUDNN = Tiles(2048, cudnn.forward, cudnn.backward)
BY_XLA = Tiles(512, _xla_forward, _xla_backward)
