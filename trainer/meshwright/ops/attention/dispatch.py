"""Chooses a kernel, and runs it on each device's own rows and heads."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from meshwright.ops.attention.declaration import declared
from meshwright.ops.attention.kernels import AttentionSizes, choose
from meshwright.ops.target import active_target, is_manual
from meshwright.ops.uses import note_use
from meshwright.planner.graph.kernels import active_planning


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array, window: int | None = None
) -> jax.Array:
    """A token sees itself and the earlier tokens of its document, or the last `window` of those.

    `query` and the result are `[batch, sequence, heads, head_width]`, `key` and `value` are
    `[batch, sequence, kv_heads, head_width]`, and `segment_ids` is `[batch, sequence]`. A document is a run
    of equal ids.
    """
    target, (_, length, all_heads, width) = active_target(), query.shape
    if target.rounds_operands and value.dtype == jnp.float32:  # The fast kernels take only bf16.
        query, key, value = (x.astype(jnp.bfloat16) for x in (query, key, value))
        return attend(query, key, value, segment_ids, window).astype(jnp.float32)
    segment_ids = jnp.broadcast_to(segment_ids, query.shape[:2]) if len(segment_ids) == 1 else segment_ids
    if target.platform == "gpu":  # Rotary positions often leave the queries and keys in f32.
        query, key = query.astype(value.dtype), key.astype(value.dtype)
    window = window if window and window < length else None
    sizes = AttentionSizes(length, all_heads, key.shape[2], width, query.dtype.name, window)
    layout, (chosen, _) = target.layout, choose(target, sizes)
    note_use(sizes)
    if planning := active_planning():
        return declared(chosen, sizes, planning.will_run, query, key, value, segment_ids)
    kernel = functools.partial(chosen.attend, window=window)
    if is_manual():
        return kernel(query, key, value, segment_ids)
    heads = layout.spec(("batch", None, "heads", None), query.shape)
    # Where KV heads do not split evenly, copies of them do, and each lands beside the queries that use it.
    if heads[2] and (copies := math.lcm(key.shape[2], layout.shards("heads")) // key.shape[2]) > 1:
        key, value = jnp.repeat(key, copies, axis=2), jnp.repeat(value, copies, axis=2)
    inputs = [(query, heads), (key, heads), (value, heads), (segment_ids, PartitionSpec(heads[0]))]
    return target.on_each_device(kernel, inputs, heads)
