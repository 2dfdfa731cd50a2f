"""Between a block's tensor-parallel products, each device along `tensor` holds a share of the sequence.

The sums across those devices become a reduce-scatter and an all-gather, which send what an all-reduce does.
In return the norms, and what remat keeps of the residual stream, are split too.
"""

import jax
from jax.sharding import PartitionSpec

from meshwright.ops.target import active_target, is_manual


def split_sequence(x: jax.Array) -> jax.Array:
    """`x` is `[batch, sequence, ...]`, and the same on all devices along `tensor`."""
    target = active_target()
    if not (axes := target.sequence_axes):
        return x
    if is_manual():
        length = x.shape[1] // target.layout.size(axes)
        return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(axes) * length, length, axis=1)
    return target.layout.pin(x, PartitionSpec(target.layout.mesh_axes("batch") or None, axes))


def join_sequence(x: jax.Array) -> jax.Array:
    target = active_target()
    if not (axes := target.sequence_axes):
        return x
    if is_manual():
        return jax.lax.all_gather(x, axes, axis=1, tiled=True)
    return target.layout.pin(split_sequence(x), PartitionSpec(target.layout.mesh_axes("batch") or None))


def with_joined_gradient(x: jax.Array) -> jax.Array:
    """Gathers the gradient of `x` once. The compiler would gather it for each product that reads it."""
    layout = active_target().layout
    whole = PartitionSpec(layout.mesh_axes("batch") or None)
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, gradient: (layout.pin(gradient, whole),))
    return same(x)
