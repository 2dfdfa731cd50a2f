"""Matrix products and table look-ups with sharded weights."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from meshwright.ops import cpu
from meshwright.ops.sequence import split_sequence, with_joined_gradient
from meshwright.ops.target import Target, active_target, is_manual
from meshwright.ops.weights import gather, with_gradient_of
from meshwright.sharding import Weight


def contract(x: jax.Array, weight: Weight, inputs: int = 1) -> jax.Array:
    """Sums the last `inputs` dimensions of `x` against the first of `weight`. `x` starts with the batch.

    >>> contract(x, Weight(w, axes=("embed", "mlp")))  # [batch, sequence, embed] to [batch, sequence, mlp]
    """
    return _contract(x, weight, inputs, ())


def contract_and_split(x: jax.Array, weight: Weight, inputs: int = 1) -> jax.Array:
    """`split_sequence(contract(...))`, with a reduce-scatter for the sum across devices."""
    return _contract(x, weight, inputs, active_target().sequence_axes)


def _contract(x: jax.Array, weight: Weight, inputs: int, sequence_axes: tuple[str, ...]) -> jax.Array:
    target = active_target()
    layout, kept = target.layout, x.ndim - inputs
    dtype = target.dtype or weight.dtype
    value = gather(weight, jnp.bfloat16 if target.rounds_operands else dtype).astype(dtype)
    x, tensordot = x.astype(value.dtype), cpu.tensordot if target.platform == "cpu" else jnp.tensordot
    if target.sums_in_f32:
        value, tensordot = with_gradient_of(gather(weight, jnp.float32), value.astype(jnp.float32)), _widened
    if is_manual():
        split = [
            tuple(n for n in names if n not in layout.table["batch"]) for names in target.split_of(weight)
        ]
        if "kv_heads" in weight.axes[inputs:] and not split[dimension := weight.axes.index("kv_heads")]:
            value = _own_kv_heads(target, value, dimension)
        product, summed = tensordot(x, value, inputs), sum(split[:inputs], ())
        if summed and summed == sequence_axes:
            return jax.lax.psum_scatter(product, summed, scatter_dimension=1, tiled=True)
        product = jax.lax.psum(product, summed)
        return split_sequence(product) if sequence_axes else product
    axes = ("batch", *[sequence_axes or None] * (kept - 1), *weight.axes[inputs:])
    spec = (
        layout.gathered()
        .with_axes(batch=layout.table["batch"])
        .spec(axes, x.shape[:kept] + value.shape[inputs:])
    )
    if jax.sharding.get_abstract_mesh().are_all_axes_explicit:
        return (_widened if target.sums_in_f32 else jnp.tensordot)(x, value, inputs, out_sharding=spec)
    product = tensordot(x, value, inputs)
    return layout.pin(with_joined_gradient(product) if sequence_axes else product, spec)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _widened(x: jax.Array, wide: jax.Array, inputs: int, out_sharding: Any = None) -> jax.Array:
    """A product in the type of `x`, whose weight's gradient is f32 before the devices add theirs up."""
    return jnp.tensordot(x, wide.astype(x.dtype), inputs, out_sharding=out_sharding)


def _widened_forward(x: jax.Array, wide: jax.Array, *settings: Any) -> tuple[jax.Array, Any]:
    return _widened(x, wide, *settings), (x, wide.astype(x.dtype))


def _widened_backward(inputs: int, out_sharding: Any, saved: Any, cotangent: jax.Array) -> Any:
    x, weight = saved
    (by_x,) = jax.vjp(lambda x: jnp.tensordot(x, weight, inputs, out_sharding=out_sharding), x)[1](cotangent)
    rows = list(range(x.ndim - inputs))
    spec = None if out_sharding is None else jax.typeof(weight).sharding.spec
    return by_x, jnp.tensordot(
        x, cotangent, (rows, rows), preferred_element_type=jnp.float32, out_sharding=spec
    )


_widened.defvjp(_widened_forward, _widened_backward)


def gather_for_activations(weight: Weight, dtype: DTypeLike) -> jax.Array:
    """A weight that is used element by element, such as a bias, in the share that `contract` gives."""
    target, value = active_target(), gather(weight, dtype)
    if is_manual() and weight.axes[:1] == ("kv_heads",) and not target.split_of(weight)[0]:
        return _own_kv_heads(target, value, 0)
    return value


def embed(tokens: jax.Array, table: Weight) -> jax.Array:
    """Rows of a `[vocab, embed]` table, for `[batch, sequence]` tokens."""
    target = active_target()
    vocab, columns = target.split_of(table)
    batch = target.layout.mesh_axes("batch")

    # Each device looks up its columns for its whole FSDP group, and the results are exchanged. That moves
    # far less than gathering the table would, and the table's gradient is summed in f32 where it lives.
    def look_up(tokens: jax.Array, table: jax.Array) -> jax.Array:
        is_exchanged = bool(columns) and set(columns) <= set(batch)
        if is_exchanged:
            tokens = jax.lax.all_gather(tokens, columns, tiled=True)
        if vocab:
            tokens = tokens - jax.lax.axis_index(vocab) * len(table)
        rows = table.at[tokens].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        rows = rows.astype(target.dtype or table.dtype)
        if is_exchanged:
            rows = jax.lax.all_to_all(rows, columns, 0, rows.ndim - 1, tiled=True)
        elif columns:
            rows = jax.lax.all_gather(rows, columns, axis=rows.ndim - 1, tiled=True)
        return jax.lax.psum(rows, vocab)

    rows = PartitionSpec(batch or None)
    matrix = PartitionSpec(vocab or None, columns or None)
    return target.on_each_device(look_up, [(tokens, rows), (table[...], matrix)], rows)


def _own_kv_heads(target: Target, value: jax.Array, dimension: int) -> jax.Array:
    """KV heads that do not split evenly are stored whole. Each device takes those that its queries use."""
    names, shards = target.layout.mesh_axes("heads"), target.layout.shards("heads")
    if not names:
        return value
    count = math.lcm(value.shape[dimension], shards)
    copies = jnp.repeat(value, count // value.shape[dimension], axis=dimension)
    return jax.lax.dynamic_slice_in_dim(
        copies, jax.lax.axis_index(names) * (count // shards), count // shards, dimension
    )
