"""Brings each device its share of the tokens and of the table, and sums their losses."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from meshwright.ops.loss.chunks import ALIGNMENT, chunked_loss, padded
from meshwright.ops.loss.declaration import declared
from meshwright.ops.target import active_target, is_manual
from meshwright.ops.uses import note_use
from meshwright.ops.weights import gather_share, with_gradient_of
from meshwright.planner.graph.kernels import active_planning
from meshwright.sharding import Weight


@dataclass(frozen=True)
class LossSizes:
    width: int
    dtype: str


def cross_entropy(
    x: jax.Array, table: Weight, targets: jax.Array, weights: jax.Array, z_loss: float = 0.0
) -> jax.Array:
    """The weighted sum of each token's loss, where the logits are `x @ table.T`.

    `x` is `[batch, sequence, embed]`, `table` is `[vocab, embed]`, and the others are `[batch, sequence]`.
    Each token's loss gains `z_loss * logsumexp(logits)**2`. `z_loss` is a Python number, and is not traced.
    """
    target = active_target()
    if target.rounds_operands and x.dtype == jnp.float32:  # The table then travels in bf16 too.
        x = x.astype(jnp.bfloat16)
    note_use(LossSizes(x.shape[-1], x.dtype.name))
    if active_planning():
        return declared(target.platform, z_loss, x, table[...].astype(x.dtype), targets, weights)
    vocab, columns = target.split_of(table)
    batch = target.layout.mesh_axes("batch")
    # In manual mode a loss is that of the device's own rows, and the step sums them.
    summed = () if is_manual() else batch

    def on_device(x: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        if vocab:
            targets = targets - jax.lax.axis_index(vocab) * len(table)
        if not target.vocabulary_axes:
            if target.platform == "gpu" and columns:
                x, table = _with_gradients_together(x, table)
            table = _whole(table, columns, x.dtype, target.sums_in_f32)
            loss = chunked_loss(vocab, target.platform, z_loss, x, table, targets, weights, len(table))
            return jax.lax.psum(loss, summed)
        # Each device trades its columns of the table for a share of its rows, and scores all the tokens.
        assert columns == target.vocabulary_axes
        entries, shards = len(table), target.layout.size(columns)
        table = padded(table.astype(x.dtype), shards * ALIGNMENT)
        table = jax.lax.all_to_all(table, columns, 0, 1, tiled=True)
        x, targets, weights = jax.lax.all_gather((x, targets, weights), columns, tiled=True)
        first = jax.lax.axis_index(columns) * len(table)
        loss = chunked_loss(
            vocab + columns, target.platform, z_loss, x, table, targets - first, weights, entries - first
        )
        return jax.lax.psum(loss / shards, summed)

    rows, matrix = PartitionSpec(batch or None), PartitionSpec(vocab or None, columns or None)
    inputs = [(x, rows), (table[...], matrix), (targets, rows), (weights, rows)]
    return target.on_each_device(on_device, inputs, PartitionSpec())


def _whole(share: jax.Array, columns: tuple[str, ...], dtype: Any, sums_in_f32: bool) -> jax.Array:
    """Gathers the table in `dtype`. It comes back in the type that its gradient is to be summed in."""

    def gather(share: jax.Array) -> jax.Array:
        return gather_share(share, [(), columns], columns)

    if not sums_in_f32:
        return gather(share.astype(dtype))
    return with_gradient_of(gather(share), gather(share.astype(dtype)).astype(share.dtype))


@jax.custom_vjp
def _with_gradients_together(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """The GPU compiler would scatter the table's gradient last, and hold it whole through every layer."""
    return arrays


_with_gradients_together.defvjp(
    lambda *arrays: (arrays, None), lambda _, gradients: jax.lax.optimization_barrier(gradients)
)
