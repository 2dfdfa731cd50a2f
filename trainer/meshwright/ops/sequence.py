"""Splitting activations along the sequence.

Along `context`, each device holds a share of every row, in all of a model's activations.

Between a block's tensor-parallel products, the devices along `tensor` split that share further. The sums
across them become a reduce-scatter and an all-gather, which send what an all-reduce does. In return the
norms, and what remat keeps of the residual stream, are split too.
"""

import jax
from jax.sharding import PartitionSpec

from meshwright.ops.target import active_target, is_manual


def own_tokens(x: jax.Array) -> jax.Array:
    """From whole rows, `[batch, sequence, ...]`, to the share that the device works on."""
    target = active_target()
    return _split(x, target.token_axes, target.tokens_spec(x.shape[1]))


def whole_rows(x: jax.Array) -> jax.Array:
    """The inverse of `own_tokens`."""
    target = active_target()
    if not target.token_axes:
        return x
    if is_manual():
        return jax.lax.all_gather(x, target.token_axes, axis=1, tiled=True)
    return target.layout.pin(x, PartitionSpec(target.layout.mesh_axes("batch") or None))


def sum_over_tokens(x: jax.Array) -> jax.Array:
    """From the device's `[batch, sequence, ...]` to `[batch, ...]`, summed over whole rows."""
    return jax.lax.psum(x.sum(axis=1), active_target().token_axes if is_manual() else ())


def sum_over_rows(x: jax.Array) -> jax.Array:
    """From the device's `[batch, ...]` to the sum over the rows of all devices."""
    return jax.lax.psum(x.sum(axis=0), active_target().layout.mesh_axes("batch") if is_manual() else ())


def row_unit() -> int:
    """What the length of a row that the step makes for itself should be a multiple of."""
    target = active_target()
    parts = target.layout.size(target.token_axes + target.sequence_axes)
    return parts * (8 if target.platform == "cpu" else 128)


def stream_spec() -> PartitionSpec:
    """How the residual stream is split."""
    target = active_target()
    return PartitionSpec(
        target.layout.mesh_axes("batch") or None, target.token_axes + target.sequence_axes or None
    )


def split_sequence(x: jax.Array) -> jax.Array:
    """`x` is `[batch, sequence, ...]`, and the same on all devices along `tensor`."""
    return _split(x, active_target().sequence_axes, stream_spec())


def join_sequence(x: jax.Array) -> jax.Array:
    target = active_target()
    if not (axes := target.sequence_axes):
        return x
    if is_manual():
        return jax.lax.all_gather(x, axes, axis=1, tiled=True)
    return target.layout.pin(split_sequence(x), target.tokens_spec(x.shape[1]))


def with_joined_gradient(x: jax.Array) -> jax.Array:
    """Gathers the gradient of `x` once. The compiler would gather it for each product that reads it."""
    target = active_target()
    joined = target.tokens_spec(x.shape[1])
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, gradient: (target.layout.pin(gradient, joined),))
    return same(x)


def _split(x: jax.Array, axes: tuple[str, ...], spec: PartitionSpec) -> jax.Array:
    layout = active_target().layout
    if not axes:
        return x
    if is_manual():
        length = x.shape[1] // layout.size(axes)
        return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(axes) * length, length, axis=1)
    return layout.pin(x, spec)
