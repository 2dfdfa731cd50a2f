"""Matrix products and table look-ups with sharded weights."""

import jax
import jax.numpy as jnp

from meshwright.ops.target import active_target
from meshwright.sharding import Weight, constrain


def contract(x: jax.Array, weight: Weight) -> jax.Array:
    """`[batch, sequence, *inputs]` times `[*inputs, *outputs]` is `[batch, sequence, *outputs]`."""
    inputs = x.ndim - 2
    y = jnp.tensordot(x, _gather(weight), inputs)
    return constrain(y, "batch", "sequence", *weight.axes[inputs:])


def embed(tokens: jax.Array, table: Weight) -> jax.Array:
    """Rows of a `[vocab, embed]` table, for `[batch, sequence]` tokens."""
    target = active_target()
    layout = target.layout
    # Each device looks up its columns for its whole FSDP group, and the results are exchanged. That moves
    # far less than gathering the table would, and the table's gradient is summed in f32 where it lives.
    replicas = tuple(name for name in layout.rules["batch"] if name not in layout.rules["embed"])
    lookup = type(layout)(layout.mesh, {**layout.rules, "batch": replicas})
    rows = table[...].at[lookup.constrain(tokens, ("batch", "sequence"))].get(mode="promise_in_bounds")
    rows = lookup.constrain(rows.astype(target.dtype), ("batch", "sequence", "embed"))
    return constrain(rows, "batch", "sequence", "embed")


def _gather(weight: Weight) -> jax.Array:
    """The weight as it is multiplied: cast first, so that FSDP moves the smaller type."""
    target = active_target()
    layout, axes = target.layout, weight.axes
    value = layout.constrain(weight[...].astype(target.dtype), axes)
    if layout.spec(axes, value.shape) == layout.gathered().spec(axes, value.shape):
        return value

    # A plain constraint would hold the gradient whole too, which takes an all-reduce, not a reduce-scatter.
    @jax.custom_vjp
    def gather(value: jax.Array) -> jax.Array:
        return layout.gathered().constrain(value, axes)

    gather.defvjp(
        lambda value: (gather(value), None), lambda _, gradient: (layout.constrain(gradient, axes),)
    )
    return gather(value)
