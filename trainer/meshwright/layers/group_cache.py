"""Attention for answers that are sampled in groups. A prompt's keys and values are held and read once.

Each shard of the batch has its own prompts, and a seat for each of their answers: with groups of 8, seat 19
is the fourth answer to the third prompt. Only answers that go on need a row, so there may be fewer rows than
seats. They use the first rows of the shard's cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from meshwright.layers.cache import Cache, type_in
from meshwright.ops.target import Target, active_target

_LOWEST = -1e30
"""A score that no token has. It is finite, since a query may see nothing of a block."""


class GroupCache(NamedTuple):
    """It takes the place of a `Cache` in a mixer's state."""

    prompts: Cache
    """A row for each prompt, with all but its last token from slot 0 on."""
    answers: Cache
    """A row for each seat. Slot 0 has the prompt's last token."""


class _Softmax(NamedTuple):
    """Attention over the slots that were read so far. Each is `[rows, kv_heads, queries, ...]`, in f32."""

    highest: jax.Array
    total: jax.Array
    """The sum of `exp(score - highest)`."""
    mixed: jax.Array
    """The values, weighted by those terms."""


def attend_in_groups(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cache: GroupCache,
    seats: jax.Array,
    positions: jax.Array,
    start: jax.Array | int,
    window: int | None,
) -> tuple[jax.Array, GroupCache]:
    """For one token of each row, `[rows, 1, heads, head_width]`, which goes into the answers' slot `start`.

    `seats` and `positions` are `[rows]`.
    """
    target, layer, held = active_target(), cache.answers.layer, cache.answers.keys.shape[2]
    of_cache = cache_spec(cache.answers.keys)
    of_rows, of_heads = PartitionSpec(of_cache[1]), PartitionSpec(of_cache[1], None, of_cache[2])
    key, value = (jnp.repeat(x, held // x.shape[2], axis=2) for x in (key, value))
    reach = window or 2**30

    def on_device(*arrays: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        query, key, value, seats, positions = arrays[:5]
        prompts = Cache(arrays[5], arrays[6], layer)
        answers = Cache(arrays[7], arrays[8], layer).extended(start, key, value)
        queries = query.reshape(len(query), key.shape[2], -1, query.shape[3])
        size = answers.keys.shape[1] // prompts.keys.shape[1]
        found = _over_prompts(target, queries, prompts, size, seats, positions, start, reach)
        block = answer_block(target, answers.keys.shape[3])

        def is_visible(slots: jax.Array) -> jax.Array:
            return (slots <= start) & (start - slots < reach)

        found = _read(found, queries, answers, block, start + 1 - reach, start + 1, is_visible)
        return (found.mixed / found.total).astype(query.dtype).reshape(query.shape), *answers[:2]

    inputs = [(x, of_heads) for x in (query, key, value)] + [(seats, of_rows), (positions, of_rows)]
    inputs += [(x, of_cache) for each in cache for x in each[:2]]
    outputs: Any = (of_heads, of_cache, of_cache)
    attended, keys, values = target.on_each_device(on_device, inputs, outputs)
    return attended, GroupCache(cache.prompts, Cache(keys, values, layer))


def cache_spec(stack: jax.Array) -> PartitionSpec:
    return active_target().layout.spec((None, "batch", "kv_heads", None, None), stack.shape)


def answer_block(target: Target, slots: int) -> int:
    """How many slots are read at a time. A GPU waits for the host at each block, so it gets few."""
    return min(slots, 32 if target.platform == "cpu" else max(256, slots // 4))


def prompt_block(target: Target, slots: int) -> int:
    return min(slots, 64 if target.platform == "cpu" else max(1024, slots // 4))


def _over_prompts(
    target: Target,
    queries: jax.Array,
    prompts: Cache,
    size: int,
    seats: jax.Array,
    positions: jax.Array,
    start: jax.Array | int,
    reach: int,
) -> _Softmax:
    """The queries of a group of `size` are laid end to end, so that one product reads their prompt."""
    (rows, kv_heads, repeats, width), (_, count, _, slots, _) = queries.shape, prompts.keys.shape
    # An empty seat computes with the first row's query, and nothing reads its result.
    taken = jnp.zeros(count * size, jnp.int32).at[seats].set(jnp.arange(rows)).reshape(count, size)
    grouped = queries[taken].swapaxes(1, 2).reshape(count, kv_heads, -1, width)
    own = jnp.repeat(positions[taken], repeats, axis=1)[:, None, :, None]

    def is_visible(slots: jax.Array) -> jax.Array:
        return (slots < own - start) & (own - slots < reach)

    zeros = jnp.zeros((*grouped.shape[:3], 1), jnp.float32)
    nothing = _Softmax(zeros + _LOWEST, zeros, jnp.zeros(grouped.shape, jnp.float32))
    block = prompt_block(target, slots)
    found = _read(nothing, grouped, prompts, block, 0, positions.max() - start, is_visible)
    return _Softmax(
        *(x.reshape(count, kv_heads, size, repeats, -1)[seats // size, :, seats % size] for x in found)
    )


def _read(
    found: _Softmax,
    queries: jax.Array,
    cache: Cache,
    block: int,
    first: jax.Array | int,
    end: jax.Array | int,
    is_visible: Callable[[jax.Array], jax.Array],
) -> _Softmax:
    """Adds the blocks that hold the slots from `first` to `end`, in as many rows as have queries."""
    (rows, kv_heads, _, width), length = queries.shape, cache.keys.shape[3]

    def add(number: jax.Array | int, found: _Softmax) -> _Softmax:
        begin = jnp.minimum(number * block, length - block)  # The last block may overlap the one before.
        keys, values = (
            jax.lax.dynamic_slice(x, (cache.layer, 0, 0, begin, 0), (1, rows, kv_heads, block, width))[
                0
            ].view(type_in(x))
            for x in cache[:2]
        )
        slots = begin + jnp.arange(block)
        visible = is_visible(slots) & (slots >= number * block)
        scores = jnp.matmul(queries, keys.mT, preferred_element_type=jnp.float32) * width**-0.5
        scores = jnp.where(visible, scores, -jnp.inf)
        highest = jnp.maximum(found.highest, scores.max(axis=3, keepdims=True))
        terms, kept = jnp.exp(scores - highest), jnp.exp(found.highest - highest)
        mixed = jnp.matmul(terms.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return _Softmax(
            highest, kept * found.total + terms.sum(axis=3, keepdims=True), kept * found.mixed + mixed
        )

    if block == length:
        return add(0, found)
    return jax.lax.fori_loop(jnp.maximum(first, 0) // block, -(-end // block), add, found)
