"""Bringing a weight from where it is stored to where it is used."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint
from jax.typing import DTypeLike

from meshwright.ops.target import active_planning, active_target, is_manual
from meshwright.sharding import Weight

GATHERED = "meshwright_gathered"


def gather(weight: Weight, dtype: DTypeLike) -> jax.Array:
    """Undoes FSDP's split and keeps `tensor`'s. The smaller of the two types travels."""
    target = active_target()
    if weight.dtype.itemsize < jnp.dtype(dtype).itemsize and jnp.issubdtype(weight.dtype, jnp.floating):
        return gather(weight, weight.dtype).astype(dtype)
    layout, axes, value = target.layout, weight.axes, stored_value(weight)
    # Each weight is gathered where it is used. Gathering all of them first is no faster on CPU hosts.
    value = as_gathered(value.astype(dtype))
    if is_manual():
        return gather_share(value, target.split_of(weight), layout.gathered_axes)
    value = layout.constrain(value, axes)
    if layout.spec(axes, value.shape) == layout.gathered().spec(axes, value.shape):
        return value

    # A plain constraint would hold the gradient whole too, which takes an all-reduce, not a reduce-scatter.
    @jax.custom_vjp
    def whole(value: jax.Array) -> jax.Array:
        return layout.gathered().constrain(value, axes)

    whole.defvjp(lambda value: (whole(value), None), lambda _, gradient: (layout.constrain(gradient, axes),))
    return whole(value)


def stored_value(weight: Weight) -> jax.Array:
    """A GPU gathers along the major dimension. Left alone, XLA transposes the whole stack for that."""
    target, value = active_target(), weight[...]
    if target.platform == "gpu" and "embed" in weight.axes[1:] and target.layout.shards("embed") > 1:
        return with_layout_constraint(value, MemoryLayout(tuple(range(value.ndim))))
    return value


def as_gathered(weight: jax.Array) -> jax.Array:
    """Tells a job's plan that from here on, FSDP no longer splits the weight."""
    planning = active_planning()
    return checkpoint_name(weight, GATHERED) if planning and not planning.will_run else weight


def gather_share(share: jax.Array, split: list[tuple[str, ...]], over: tuple[str, ...]) -> jax.Array:
    """All-gathers one device's share along the mesh axes in `over`. Its gradient is a reduce-scatter."""
    for dimension, names in enumerate(split):
        if gathered := tuple(name for name in names if name in over):
            share = jax.lax.all_gather(share, gathered, axis=dimension, tiled=True)
    return share


def gather_share_as(
    dtype: DTypeLike, share: jax.Array, split: list[tuple[str, ...]], over: tuple[str, ...]
) -> jax.Array:
    """Gathers in `dtype`. The result has the type that the devices are to add up its gradient in."""
    narrow = gather_share(share.astype(dtype), split, over)
    if not active_target().sums_in_f32:
        return narrow
    return with_gradient_of(gather_share(share, split, over), narrow.astype(share.dtype))


@jax.custom_vjp
def with_gradient_of(source: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `value`, but sends its gradient to `source`. The two are the same array in different types.

    Nothing reads `source`, so the compiler drops what makes it, and keeps only its backward pass.
    """
    return value


with_gradient_of.defvjp(
    lambda source, value: (value, jnp.zeros((), source.dtype)),
    lambda like, gradient: (gradient.astype(like.dtype), None),
)
