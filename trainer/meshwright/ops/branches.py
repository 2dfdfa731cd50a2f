"""Rows in which several answers share a prompt.

A group is a run of equal segment ids: a prompt, and then its answers one after another. Where the position
does not go up, another answer begins, which sees the group's tokens before that position and its own.

    tokens     P P P A A B B B
    positions  0 1 2 3 4 3 4 5

What treats each token alone runs on such a row as it is. For what mixes tokens, the row is spread into one
row for each answer, with copies of the prompts: `P P P A A` and `P P P B B B`. So any kernel can run on it.
Only the CPU's tiles read the row as it is, and pass over the other answers.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from meshwright.ops.attention import attend, cpu_tiles
from meshwright.ops.attention.documents import document_starts, running_count
from meshwright.ops.sequence import own_tokens, row_unit
from meshwright.ops.target import active_planning, active_target, is_manual
from meshwright.sharding.layout import names_in

_SHORT_ROW = 128
"""Up to this length, a CPU spreads the rows too."""


@dataclass(frozen=True)
class Branching:
    """The limits that a job's rows keep to."""

    answers: int
    """The most in a group."""
    length: int
    """The most tokens in a row's prompts together with the k-th answer to each, for any k."""


class Branches(NamedTuple):
    """Where each token goes when its row is spread. The arrays have whole rows in every mode."""

    answers: jax.Array
    """`[batch, sequence]`: the number of each token's answer in its group. A prompt counts to the first."""
    last: jax.Array
    """`[batch, sequence]`: the highest position in each token's group."""
    bounds: jax.Array
    """`[batch, sequence, 3]`: where each token's group starts, its prompt ends, and its answer starts."""
    places: jax.Array
    """`[batch, answers, sequence]`: each token's place in each spread row, or -1."""
    sources: jax.Array
    """`[batch, answers, length]`: the token at each place of each spread row."""
    is_original: jax.Array
    """Like `sources`: whether the place's result is its token's, and not a copy's or padding."""
    segment_ids: jax.Array
    """`[batch * answers, length]`, of the spread rows. So is the next."""
    positions: jax.Array


def branches_of(segment_ids: jax.Array, positions: jax.Array, branching: Branching) -> Branches:
    target = active_target()
    length = min(branching.length + -branching.length % row_unit(), positions.shape[1])
    rows = PartitionSpec(target.layout.mesh_axes("batch") or None)
    # On each device, since the compiler would gather the whole batch to sort it.
    find = functools.partial(_find, branching.answers, length)
    return target.on_each_device(find, [(segment_ids, rows), (positions, rows)], rows)


def spread(x: jax.Array, branches: Branches, head_axes: tuple[str, ...] = ()) -> jax.Array:
    """From the device's `[batch, sequence, ...]` to its `[batch * answers, length, ...]`."""
    return _on_whole_rows(_spread, x, branches, head_axes)


def collect(x: jax.Array, branches: Branches, head_axes: tuple[str, ...] = ()) -> jax.Array:
    """The inverse of `spread`. A prompt's token gets the value of its first copy."""
    return _on_whole_rows(_collect, x, branches, head_axes)


def attend_in_branches(
    query: jax.Array, key: jax.Array, value: jax.Array, branches: Branches, window: int | None = None
) -> jax.Array:
    """`attend`, where each answer sees its prompt and not the other answers."""

    def head_axes(x: jax.Array) -> tuple[str, ...]:
        if is_manual() or active_planning():
            return ()
        return names_in(active_target().layout.spec(("batch", "heads"), (len(x), x.shape[2]))[1])

    target = active_target()
    is_in_tiles = target.platform == "cpu" and query.shape[1] > _SHORT_ROW
    if is_in_tiles and not (target.token_axes or active_planning()):
        return _in_cpu_tiles(query, key, value, _reach(branches.bounds, window), head_axes(query))
    query, key, value = (spread(x, branches, head_axes(x)) for x in (query, key, value))
    mixed = attend(query, key, value, own_tokens(branches.segment_ids), window)
    return collect(mixed, branches, head_axes(mixed))


def _in_cpu_tiles(
    query: jax.Array, key: jax.Array, value: jax.Array, reach: jax.Array, head_axes: tuple[str, ...]
) -> jax.Array:
    target, kv_heads = active_target(), key.shape[2]
    if (copies := math.lcm(kv_heads, target.layout.size(head_axes)) // kv_heads) > 1:
        key, value = jnp.repeat(key, copies, axis=2), jnp.repeat(value, copies, axis=2)
    spec = target.tokens_spec(query.shape[1], head_axes)
    inputs = [(query, spec), (key, spec), (value, spec), (reach, PartitionSpec(spec[0]))]
    return target.on_each_device(cpu_tiles.attend_with_gaps, inputs, spec)


def _reach(bounds: jax.Array, window: int | None) -> jax.Array:
    """For `cpu_tiles.attend_with_gaps`. A token with no gap gets all before its earliest key as one."""
    start, fork, own = jnp.unstack(bounds, axis=2)
    nearest = jnp.arange(bounds.shape[1], dtype=bounds.dtype) + 1 - (window or bounds.shape[1])
    earliest = jnp.where(nearest >= own, nearest, jnp.maximum(start, nearest - (own - fork)))
    has_gap = (earliest < fork) & (fork < own)
    earliest = jnp.where(has_gap | (fork == own), earliest, jnp.maximum(earliest, own))
    return jnp.stack([earliest, jnp.where(has_gap, fork, 0), jnp.where(has_gap, own, earliest)], axis=2)


def _find(count: int, length: int, segment_ids: jax.Array, positions: jax.Array) -> Branches:
    size, is_real = positions.shape[1], segment_ids > 0
    index, is_first = jnp.arange(size), document_starts(segment_ids)
    restarts = is_real & ~is_first & (positions <= jnp.pad(positions[:, :-1], ((0, 0), (1, 0))))

    def next_where(flags: jax.Array) -> jax.Array:
        return jax.lax.cummin(jnp.where(flags, index, size - 1), axis=1, reverse=True)

    counted = running_count(restarts)
    answers = counted - jax.lax.cummax(jnp.where(is_first, counted, 0), axis=1)
    end = next_where(jnp.pad(is_first[:, 1:], ((0, 0), (0, 1))))
    # A group with one answer has no restart of its own, and is in no further row, so its fork is never used.
    is_prompt = (answers == 0) & (positions < _take(positions, next_where(restarts)))
    number = jnp.arange(count)[:, None]
    is_own = is_real[:, None] & (answers[:, None] == number)
    is_in = is_own | ((is_real & is_prompt)[:, None] & (number <= _take(answers, end)[:, None]))
    places = jnp.where(is_in, running_count(is_in) - 1, -1)
    sources = jnp.argsort(~is_in, axis=2, stable=True)[:, :, :length]
    is_filled = jnp.take_along_axis(is_in, sources, axis=2)

    def copied(x: jax.Array) -> jax.Array:
        return jnp.where(is_filled, _take(x, sources), 0).reshape(-1, length)

    # No position reaches the next group's start, so the running maximum begins anew in each group.
    start = jax.lax.cummax(jnp.where(is_first, index, 0), axis=1)
    last = _take(jax.lax.cummax(start + positions, axis=1), end) - start
    own = jax.lax.cummax(jnp.where(is_first | restarts | ~is_real, index, 0), axis=1)  # Padding sees itself.
    bounds = jnp.stack(
        [jnp.where(is_real, x, own) for x in (start, start + _take(positions, own), own)], axis=2
    )
    return Branches(
        answers,
        last,
        bounds,
        places,
        sources,
        jnp.take_along_axis(is_own, sources, axis=2),
        copied(segment_ids),
        copied(positions),
    )


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    """For each row, `x[index]`."""
    return jax.vmap(lambda x, index: x.at[index].get(mode="promise_in_bounds"))(x, index)


def _masked(mask: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), x, 0)


def _on_whole_rows(
    function: jax.custom_vjp, x: jax.Array, branches: Branches, head_axes: tuple[str, ...]
) -> jax.Array:
    target = active_target()
    axes, spec = target.token_axes, target.tokens_spec(x.shape[1], head_axes)

    def on_device(x: jax.Array, *indices: jax.Array) -> jax.Array:
        if not axes:
            return function(x, *indices)
        y = function(jax.lax.all_gather(x, axes, axis=1, tiled=True), *indices)
        share = y.shape[1] // jax.lax.axis_size(axes)
        return jax.lax.dynamic_slice_in_dim(y, jax.lax.axis_index(axes) * share, share, axis=1)

    indices = branches.answers, branches.places, branches.sources, branches.is_original
    return target.on_each_device(
        on_device, [(x, spec), *((y, PartitionSpec(spec[0])) for y in indices)], spec
    )


# Both gradients are written as gathers. A scatter-add is slow, and on a GPU it adds in no fixed order.
@jax.custom_vjp
def _spread(x: jax.Array, *indices: jax.Array) -> jax.Array:
    sources = indices[2]
    return _take(x, sources).reshape(-1, sources.shape[2], *x.shape[2:])


def _spread_backward(indices: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
    _, places, sources, _ = indices
    flat = jnp.maximum(places, 0) + jnp.arange(places.shape[1])[:, None] * sources.shape[2]
    copies = _masked(places >= 0, _take(cotangent.reshape(len(places), -1, *cotangent.shape[2:]), flat))
    return copies.sum(axis=1, dtype=jnp.float32).astype(cotangent.dtype), None, None, None, None


@jax.custom_vjp
def _collect(x: jax.Array, *indices: jax.Array) -> jax.Array:
    answers, places, sources, _ = indices
    own = jnp.take_along_axis(places, answers[:, None], axis=1)[:, 0]
    flat = answers * sources.shape[2] + jnp.maximum(own, 0)
    return _masked(own >= 0, _take(x.reshape(len(places), -1, *x.shape[2:]), flat))


def _collect_backward(indices: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
    _, _, sources, is_original = indices
    copies = _masked(is_original, _take(cotangent, sources))
    return copies.reshape(-1, *copies.shape[2:]), None, None, None, None


_spread.defvjp(lambda x, *indices: (_spread(x, *indices), indices), _spread_backward)
_collect.defvjp(lambda x, *indices: (_collect(x, *indices), indices), _collect_backward)
