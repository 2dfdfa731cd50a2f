"""Attention on cuDNN's packed layout, which is told where each document lies and so needs no mask.

A call has a fixed number of slots for each row's documents, and each slot costs a whole row of workspace.
So there are few, and a row with more documents takes more calls:

- The row is cut into as many blocks as there are slots. The first call takes the documents that hold a
  block's first token, which includes all that cross from one block to the next.
- Each other document lies inside one block. Further calls see each block as a short row with slots of its
  own, and repeat until no document is left.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshwright.ops.attention import cudnn
from meshwright.ops.attention.documents import document_numbers, document_starts, running_count
from meshwright.ops.kernel import SHARED_WORK
from meshwright.ops.remat_names import ATTENDED

MOST_SLOTS = 8
MOST_ELEMENTS = 2**31
"""Offsets count elements in 32 bits, so larger queries are split by rows, and then by KV heads."""

_FEWEST_SLOTS = 2
_MOST_WORKSPACE_BYTES = 4.1 * 2**30
_SHORTEST_BLOCK = 16

_Arrays = Sequence[jax.Array]
_Numbers = tuple[jax.Array, jax.Array]
"""Each token's document number: in the first call, and among its block's documents for the further calls.
A token has one of the two, and the other is -1. The second array is `[batch * blocks, sequence / blocks]`."""


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array,
    window: int | None = None,
    slots: int | None = None,
) -> jax.Array:
    rows, length, heads, width = query.shape
    if query.size >= MOST_ELEMENTS:
        axis, count = (0, rows) if rows > 1 else (2, key.shape[2])
        halves = (jnp.split(x, [x.shape[axis] // count * (count // 2)], axis) for x in (query, key, value))
        ids = jnp.split(segment_ids, [rows // 2]) if rows > 1 else [segment_ids] * 2
        return jnp.concatenate(
            [attend(q, k, v, own, window, slots) for q, k, v, own in zip(*halves, ids, strict=True)], axis
        )
    slots = slots or slots_for(rows * length, heads, width, heads != key.shape[2])
    return _attend(slots, window, (query, key, value), _number_documents(segment_ids, slots))


def slots_for(tokens: float, heads: float, width: int, is_grouped: bool) -> int:
    """As many slots as the workspace has room for, with one device's tokens and heads."""
    affordable = _MOST_WORKSPACE_BYTES // cudnn.workspace_bytes(tokens, heads, width, is_grouped)
    return int(min(max(affordable, _FEWEST_SLOTS), MOST_SLOTS))


def _number_documents(segment_ids: jax.Array, slots: int) -> _Numbers:
    length = segment_ids.shape[1]
    most_blocks = min(slots, max(length // _SHORTEST_BLOCK, 1))
    block = length // max(count for count in range(1, most_blocks + 1) if length % count == 0)
    starts, documents = document_starts(segment_ids), document_numbers(segment_ids)
    goes_first = (documents[:, -1:] <= slots) | (documents[:, :, None] == documents[:, None, ::block]).any(
        axis=2
    )

    def number(chosen: jax.Array, span: int) -> jax.Array:
        counts = running_count((starts & chosen).reshape(-1, span))
        return jnp.where(chosen.reshape(-1, span), counts - 1, -1)

    return number(goes_first, length), number(~goes_first, block)


def _visible(numbers: jax.Array, slots: int, window: int | None) -> cudnn.Visible:
    """Puts document number `n` in slot `n`. Documents with a number outside the slots are left out."""
    length = numbers.shape[1]
    is_inside = numbers[:, None, :] == jnp.arange(slots)[:, None]
    lengths = is_inside.sum(axis=2, dtype=jnp.int32)
    offsets = jnp.where(is_inside, jnp.arange(length, dtype=jnp.int32), length).min(axis=2)
    return cudnn.Visible(
        window=window if window and window < length else None,
        lengths=jnp.where(lengths > 0, lengths, -1),
        offsets=jnp.pad(jnp.where(lengths > 0, offsets, -1), ((0, 0), (0, 1)), constant_values=-1),
    )


def _fill_in(
    results: _Arrays,
    call: Callable[[_Arrays, cudnn.Visible], _Arrays],
    arrays: _Arrays,
    numbers: jax.Array,
    slots: int,
    window: int | None,
) -> list[jax.Array]:
    """Writes what `call` gives for the documents that the first call left out into its `results`."""

    def in_blocks(arrays: _Arrays) -> list[jax.Array]:
        return [array.reshape(*numbers.shape, *array.shape[2:]) for array in arrays]

    def take_more(turn: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        slot = numbers - turn * slots
        is_taken = ((slot >= 0) & (slot < slots)).reshape(*results[0].shape[:2], 1, 1)
        found = call(in_blocks(arrays), _visible(slot, slots, window))
        return [
            jnp.where(is_taken, new.reshape(old.shape), old) for new, old in zip(found, results, strict=True)
        ]

    with jax.named_scope(SHARED_WORK):
        return jax.lax.fori_loop(0, numbers.max() // slots + 1, take_more, list(results))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(slots: int, window: int | None, arrays: _Arrays, numbers: _Numbers) -> jax.Array:
    return _forward(slots, window, arrays, numbers)[0]


def _forward(slots: int, window: int | None, arrays: _Arrays, numbers: _Numbers) -> tuple[jax.Array, tuple]:
    def call(arrays: _Arrays, visible: cudnn.Visible) -> _Arrays:
        return cudnn.forward(arrays, visible)[:1]

    mixed, log_sums = cudnn.forward(arrays, _visible(numbers[0], slots, window))
    (mixed,) = _fill_in([mixed], call, arrays, numbers[1], slots, window)
    mixed, log_sums = checkpoint_name(mixed, ATTENDED), checkpoint_name(log_sums, ATTENDED)
    return mixed, (arrays, numbers, mixed, log_sums)


def _backward(slots: int, window: int | None, saved: tuple, cotangent: jax.Array) -> tuple:
    arrays, numbers, mixed, log_sums = saved

    # The number of further calls is not known, so their softmax sums are recomputed. That costs little.
    def call(blocks: _Arrays, visible: cudnn.Visible) -> _Arrays:
        *arrays, mixed, cotangent = blocks
        return cudnn.backward(arrays, visible, mixed, cudnn.forward(arrays, visible)[1], cotangent)

    gradients = cudnn.backward(arrays, _visible(numbers[0], slots, window), mixed, log_sums, cotangent)
    return tuple(_fill_in(gradients, call, [*arrays, mixed, cotangent], numbers[1], slots, window)), None


_attend.defvjp(_forward, _backward)
