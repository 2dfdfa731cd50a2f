"""Chooses a kernel, and runs it on each device's own rows and heads."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from meshwright.ops.attention import cudnn, splash, xla
from meshwright.ops.target import Target, active_target

Kernel = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def attend(query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """A token sees itself and the earlier tokens that have its segment id.

    `query` and the result are `[batch, sequence, heads, head_width]`, `key` and `value` are
    `[batch, sequence, kv_heads, head_width]`, and `segment_ids` is `[batch, sequence]`.
    """
    target = active_target()
    layout, kernel = target.layout, _choose(target, query)
    if layout.mesh.size == 1:
        return kernel(query, key, value, segment_ids)
    # Where KV heads do not split evenly, copies of them do, and each lands beside the queries that use it.
    copies = math.lcm(key.shape[2], layout.shards("heads")) // key.shape[2]
    if copies > 1:
        key, value = jnp.repeat(key, copies, axis=2), jnp.repeat(value, copies, axis=2)
    # Gradients are summed over every mesh axis that the specs leave out, so they name those of size 1 too.
    batch = layout.mesh_axes("batch") + tuple(name for name, size in layout.mesh.shape.items() if size == 1)
    rows, heads = PartitionSpec(batch), PartitionSpec(batch, None, layout.mesh_axes("heads") or None)
    return jax.shard_map(
        kernel, mesh=layout.mesh, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False
    )(query, key, value, segment_ids)


def _choose(target: Target, query: jax.Array) -> Kernel:
    if target.platform == "tpu":
        return splash.attend
    if target.platform == "gpu" and cudnn.supports(query):
        return cudnn.attend
    return xla.attend
