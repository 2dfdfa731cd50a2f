"""Frozen matrices in `int8` or `nf4`: a code for each value, and a scale for each block of inputs.

A matrix is decoded where it is used, and again in the backward pass, so only one layer's are ever wide.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from meshwright.ops.target import active_target
from meshwright.ops.weights import gather_share
from meshwright.sharding import Weight

NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
"""The quantiles of a normal distribution that the codes stand for, from the QLoRA paper's appendix."""

_LARGEST_INT8 = 127


def quantize(values: jax.Array, dtype: Any, axis: int, block: int) -> tuple[jax.Array, jax.Array]:
    """The codes, as int8 or pairs of NF4 in uint8, and the largest magnitude of each block along `axis`."""
    shape = values.shape
    blocks = values.astype(jnp.float32).reshape(*shape[:axis], -1, block, *shape[axis + 1 :])
    # Rounded in a way that the compiler may not skip, since the codes must suit the scale that is stored.
    scales = jax.lax.reduce_precision(jnp.abs(blocks).max(axis=axis + 1, keepdims=True), 8, 7)
    ratios = (blocks / jnp.where(scales > 0, scales, 1)).reshape(shape)
    if jnp.dtype(dtype) == jnp.int8:
        codes = jnp.round(jnp.clip(ratios, -1, 1) * _LARGEST_INT8).astype(jnp.int8)
    else:
        nearest = functools.reduce(jnp.add, ((ratios > x).astype(dtype) for x in (NF4[1:] + NF4[:-1]) / 2))
        pairs = nearest.reshape(*shape[:-1], -1, 2)
        codes = pairs[..., 0] << 4 | pairs[..., 1]
    return codes, scales.squeeze(axis + 1).astype(jnp.bfloat16)


def decode(codes: jax.Array) -> jax.Array:
    """The f32 values from -1 to 1 that the codes stand for."""
    if codes.dtype == jnp.int8:
        return codes.astype(jnp.float32) * np.float32(1 / _LARGEST_INT8)
    numbers = (codes[..., None] >> np.array([4, 0], np.uint8)).reshape(*codes.shape[:-1], -1)
    # Choosing bit by bit is elementwise. A look-up in the table would be a gather, which is slower.
    # The first choice is by a mask: `where` would broadcast the values, which a loop then holds whole.
    bits, is_odd = NF4.view(np.uint32), (numbers & 1).astype(jnp.uint32) * np.uint32(2**32 - 1)
    choices = [low ^ (is_odd & (low ^ high)) for low, high in zip(bits[::2], bits[1::2], strict=True)]
    for bit in (2, 4, 8):
        is_set = numbers & bit > 0
        choices = [
            jnp.where(is_set, high, low) for low, high in zip(choices[::2], choices[1::2], strict=True)
        ]
    return jax.lax.bitcast_convert_type(choices[0], jnp.float32)


def dequantize(codes: jax.Array, scales: jax.Array, axis: int) -> jax.Array:
    return decode(codes) * _repeated(scales, axis, codes.shape[axis])


def as_weight(codes: Weight, scales: Weight) -> Weight:
    """The matrix in the type that is computed in, and split as it would be if it were stored so."""
    target, metadata = active_target(), dict(codes.get_metadata())
    axis, last = metadata["stacks"] + metadata["inputs"] - 1, len(codes.axes) - 1
    of_codes, of_scales = target.split_of(codes), target.split_of(scales)
    # Each of the two is shorter than the matrix in one dimension, which the mesh may then not divide.
    taken = sum(of_codes[:last], ())
    split = [*of_codes[:last], tuple(name for name in of_scales[last] if name not in taken)]

    def on_device(codes: jax.Array, scales: jax.Array) -> jax.Array:
        values, rows = decode(codes), codes.shape[axis]
        scales = gather_share(scales, [*[()] * last, of_scales[last]], taken)
        if split[last] != of_codes[last]:
            values = _own_part(values, last, split[last])
        if split[axis] == of_scales[axis]:
            factors = _repeated(scales, axis, rows)
        else:
            factors = _own_part(
                _repeated(scales, axis, rows * target.layout.size(split[axis])), axis, split[axis]
            )
        return (values * factors).astype(target.dtype or jnp.float32)

    specs = [PartitionSpec(*(names or None for names in each)) for each in (of_codes, of_scales, split)]
    value = target.on_each_device(on_device, [(codes[...], specs[0]), (scales[...], specs[1])], specs[2])
    metadata["split"] = tuple(split)
    return Weight(value, **metadata)


def _repeated(scales: jax.Array, axis: int, length: int) -> jax.Array:
    return jnp.repeat(scales.astype(jnp.float32), length // scales.shape[axis], axis)


def _own_part(whole: jax.Array, axis: int, names: tuple[str, ...]) -> jax.Array:
    size = whole.shape[axis] // jax.lax.axis_size(names)
    return jax.lax.dynamic_slice_in_dim(whole, jax.lax.axis_index(names) * size, size, axis)
