"""Matrix products and table look-ups with sharded weights."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from meshwright.ops import cpu, fp8
from meshwright.ops.sequence import split_sequence, stream_spec, with_joined_gradient
from meshwright.ops.target import Target, active_planning, active_target, is_manual
from meshwright.ops.weights import gather, gather_share, stored_value, with_gradient_of
from meshwright.sharding import Weight
from meshwright.sharding.layout import names_in

# From here on, a CPU adds a low-rank update to its matrix sooner than to each token. In bf16, that sum would
# round the update away.
_FEWEST_TOKENS_TO_MERGE = 256


def contract(x: jax.Array, weight: Weight, inputs: int = 1) -> jax.Array:
    """Sums the last `inputs` dimensions of `x` against the first of `weight`. `x` starts with the batch.

    >>> contract(x, Weight(w, axes=("embed", "mlp")))  # [batch, sequence, embed] to [batch, sequence, mlp]
    """
    return _contract(x, weight, inputs, ())


def contract_exactly(x: jax.Array, weight: Weight, inputs: int = 1) -> jax.Array:
    """`contract` in f32, whatever the job's precision is."""
    with dataclasses.replace(active_target(), dtype=jnp.float32, exact=True, sums_in_f32=False).active():
        return contract(x, weight, inputs)


def project(x: jax.Array, weight: Weight, inputs: int, is_output: bool, may_use_fp8: bool) -> jax.Array:
    """`contract` for a block's projection. An output is also split, as `split_sequence` would."""
    target = active_target()
    in_precision = _contract_in_fp8 if target.uses_fp8 and may_use_fp8 else _contract
    return in_precision(x, weight, inputs, target.sequence_axes if is_output else ())


def project_with_update(
    x: jax.Array, weight: Weight, first: Weight, second: Weight, scale: float
) -> jax.Array:
    """`project` by `weight + scale * first @ second`. `weight` says which of its dimensions are inputs."""
    target, inputs = active_target(), weight.inputs
    is_plain = target.platform == "cpu" and target.layout.mesh.size == 1 and not active_planning()
    is_f32 = target.dtype == jnp.float32 and not (target.uses_fp8 or target.rounds_operands)
    if is_plain and is_f32 and math.prod(x.shape[:-inputs]) >= _FEWEST_TOKENS_TO_MERGE:
        matrix, left, right = (each[...].astype(jnp.float32) for each in (weight, first, second))
        return cpu.updated_tensordot(x.astype(jnp.float32), matrix, left * scale, right, inputs)
    product = project(x, weight, inputs, weight.is_output, may_use_fp8=True)
    return product + project(
        contract(x, first, inputs) * scale, second, 1, weight.is_output, may_use_fp8=False
    )


def sum_over_devices(
    product: jax.Array, summed: tuple[str, ...], sequence_axes: tuple[str, ...]
) -> jax.Array:
    """Adds up the partial sums along `summed`, and splits the sequence. The two make one reduce-scatter."""
    if summed and summed == sequence_axes:
        return jax.lax.psum_scatter(product, summed, scatter_dimension=1, tiled=True)
    product = jax.lax.psum(product, summed)
    return split_sequence(product) if sequence_axes else product


def _contract_in_fp8(x: jax.Array, weight: Weight, inputs: int, sequence_axes: tuple[str, ...]) -> jax.Array:
    """Each device scales its own share of the activations, so that no product waits for the others."""
    target, own_heads = active_target(), _own_heads_of(weight, inputs)
    split, over = target.split_of(weight), target.layout.gathered_axes
    kept = [tuple(name for name in names if name not in over) for names in split]

    def on_device(x: jax.Array, share: jax.Array) -> jax.Array:
        matrix = jax.tree.map(own_heads, fp8.gather(share, split, over))
        return sum_over_devices(fp8.tensordot(x, matrix, inputs), sum(kept[:inputs], ()), sequence_axes)

    stored = stored_value(weight), PartitionSpec(*(names or None for names in split))
    result = stream_spec() if sequence_axes else target.tokens_spec(x.shape[1], *kept[inputs:])
    return target.on_each_device(
        on_device, [(x, target.tokens_spec(x.shape[1], *kept[:inputs])), stored], result
    )


def _own_heads_of(weight: Weight, inputs: int) -> Callable[[jax.Array], jax.Array]:
    """In manual mode, the function from a gathered weight to its KV heads that this device uses."""
    target = active_target()
    has_kv_heads = is_manual() and "kv_heads" in weight.axes[inputs:]
    if has_kv_heads and not target.split_of(weight)[dimension := weight.axes.index("kv_heads")]:
        return lambda value: _own_kv_heads(target, value, dimension) if value.ndim else value
    return lambda value: value


def _contract(x: jax.Array, weight: Weight, inputs: int, sequence_axes: tuple[str, ...]) -> jax.Array:
    target = active_target()
    layout, kept = target.layout, x.ndim - inputs
    dtype = target.dtype or jnp.result_type(x.dtype, weight.dtype)
    value = gather(weight, jnp.bfloat16 if target.rounds_operands else dtype).astype(dtype)
    # The CPU's product flattens the tokens, for which the compiler would gather a row that is split.
    is_flat = target.platform == "cpu" and (is_manual() or not target.token_axes)
    x, tensordot = x.astype(value.dtype), cpu.tensordot if is_flat else jnp.tensordot
    if target.sums_in_f32:
        value, tensordot = with_gradient_of(gather(weight, jnp.float32), value.astype(jnp.float32)), _widened
    if is_manual():
        summed = sum(target.split_of(weight)[:inputs], ())
        summed = tuple(name for name in summed if name not in layout.gathered_axes)
        product = tensordot(x, _own_heads_of(weight, inputs)(value), inputs)
        return sum_over_devices(product, summed, sequence_axes)
    tokens = target.token_axes_for(x.shape[1]) + sequence_axes if kept > 1 else ()
    axes = ("batch", *["sequence"] * (kept - 1), *weight.axes[inputs:])
    activations = layout.gathered().with_axes(batch=layout.table["batch"], sequence=tokens)
    spec = activations.spec(axes, x.shape[:kept] + value.shape[inputs:])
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
    rows = target.tokens_spec(tokens.shape[1]) if tokens.ndim > 1 else PartitionSpec(target.tokens_spec(1)[0])
    apart = tuple(name for part in rows for name in names_in(part))
    stored, vocab = vocab, tuple(name for name in vocab if name not in apart)

    # Each device looks up its columns for its whole FSDP group, and the results are exchanged. That moves
    # far less than gathering the table would, and the table's gradient is summed in f32 where it lives.
    def look_up(tokens: jax.Array, table: jax.Array) -> jax.Array:
        table, is_exchanged = gather_share(table, [stored], apart), bool(set(columns) & set(apart))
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

    matrix = PartitionSpec(stored or None, columns or None)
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
