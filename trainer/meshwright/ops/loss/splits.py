"""How the devices share the work of an operation on the output table: by tokens, and by vocabulary."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from meshwright.ops.kernel import Split
from meshwright.ops.loss.chunks import ALIGNMENT, padded
from meshwright.ops.target import active_target, is_manual
from meshwright.ops.weights import gather_share, gather_share_as
from meshwright.sharding import Weight


def as_rows(x: jax.Array, tokens: jax.Array) -> jax.Array:
    """With more or fewer dimensions of tokens than two, all but the first become the sequence."""
    return x.reshape(len(x), -1, *x.shape[tokens.ndim :])


def as_operand(x: jax.Array) -> jax.Array:
    """`x` in the type that it is multiplied in. The table travels in that type too."""
    return x.astype(jnp.bfloat16) if active_target().rounds_operands and x.dtype == jnp.float32 else x


def split_for(x: jax.Array, table: Weight) -> Split:
    target = active_target()
    vocab, columns = target.split_of(table)
    # In manual mode a loss is that of the device's own rows, and the step sums them.
    rows = () if is_manual() else target.layout.mesh_axes("batch")
    return {"b": rows, "s": target.token_axes_for(x.shape[1]), "v": vocab, "e": columns}


def traded_axes(split: Split) -> tuple[str, ...]:
    """The mesh axes along which the devices trade their own tokens for a share of the vocabulary."""
    return split.get("e", ()) if active_target().vocabulary_axes else ()


def split_vocabulary(split: Split, *arrays: jax.Array) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """Gives a device whole rows of the table, and counts the targets from the first of those rows.

    It returns the mesh axes that now split the vocabulary, and the operands of `in_chunks`.
    """
    target, (x, table, targets, weights) = active_target(), arrays
    vocab, columns, entries = split.get("v", ()), split.get("e", ()), len(table)
    if vocab:
        targets = targets - jax.lax.axis_index(vocab) * entries
    if not traded_axes(split):
        if target.platform == "gpu" and columns:
            x, table = _with_gradients_together(x, table)
        table = gather_share_as(x.dtype, table, [(), columns], columns)
        return vocab, (x, table, targets, weights, entries)
    # Each device trades its columns of the table for a share of its rows, and scores all the tokens.
    assert columns == target.vocabulary_axes
    table = padded(table.astype(x.dtype), target.layout.size(columns) * ALIGNMENT)
    table = jax.lax.all_to_all(table, columns, 0, 1, tiled=True)
    x, targets, weights = jax.lax.all_gather((x, targets, weights), columns, tiled=True)
    first = jax.lax.axis_index(columns) * len(table)
    return vocab + columns, (x, table, targets - first, weights, entries - first)


def split_teacher(split: Split, x: jax.Array, table: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
    """A teacher's tokens and rows that match those of `split_vocabulary`, and the number of the first row."""
    vocab, columns, traded = split.get("v", ()), split.get("f", ()), traded_axes(split)
    first = jax.lax.axis_index(vocab) * len(table) if vocab else 0
    if not traded:
        return x, gather_share(table, [(), columns], columns), first
    parts = active_target().layout.size(traded)
    table = padded(table, parts * ALIGNMENT)
    rows = len(table) // parts
    start = jax.lax.axis_index(traded) * rows
    if columns == traded:
        table = jax.lax.all_to_all(table, traded, 0, 1, tiled=True)
    else:  # The mesh does not divide the teacher's width.
        table = jax.lax.dynamic_slice_in_dim(gather_share(table, [(), columns], columns), start, rows)
    return jax.lax.all_gather(x, traded, tiled=True), table, first + start


@jax.custom_jvp
def _with_gradients_together(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """The GPU compiler would scatter the table's gradient last, and hold it whole through every layer."""
    return arrays


@functools.partial(_with_gradients_together.defjvp, symbolic_zeros=True)
def _tied_tangents(arrays: tuple[jax.Array, ...], tangents: tuple[Any, ...]) -> Any:
    has_frozen = any(isinstance(tangent, SymbolicZero) for tangent in tangents)
    return arrays, tangents if has_frozen else jax.lax.optimization_barrier(tangents)
