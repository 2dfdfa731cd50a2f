"""Checksums that are computed on the devices and do not depend on an array's layout."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Checksums = Callable[[dict[str, jax.Array]], dict[str, jax.Array]]
"""The function `checksums`, or an executable compiled from it for particular arrays."""


@jax.jit
def checksums(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A uint32 for each array. Every host must call this."""
    return {name: _checksum(array) for name, array in arrays.items()}


@jax.jit  # With its own `jit`, it is traced once for all arrays of one shape.
def _checksum(array: jax.Array) -> jax.Array:
    """The wrapping sum of a hash of each word and its global index.

    The hash is one-to-one, so a change to any one word always shows.
    """
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    elif array.dtype == bool:
        array = array.astype(jnp.uint8)
    bits = min(jax.dtypes.itemsize_bits(array.dtype), 32)
    words = lax.bitcast_convert_type(array, f"uint{bits}").astype(jnp.uint32)
    # This uses `lax`: a task traces it at every restart, and each jax.numpy operator adds a nested trace.
    salt, zero = lax.full_like(words, 0), np.uint32(0)
    for axis in range(words.ndim):
        stride = np.uint32(math.prod(words.shape[axis + 1 :]) * 0x9E3779B1 % 2**32)
        salt = lax.add(salt, lax.mul(lax.broadcasted_iota(np.uint32, words.shape, axis), stride))
    hashed = lax.bitwise_xor(words, salt)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        hashed = lax.mul(lax.bitwise_xor(hashed, _high_half(hashed)), np.uint32(multiplier))
    mixed = lax.bitwise_xor(hashed, _high_half(hashed))
    # For a single sum, XLA's CPU backend would first write out every hash, a second copy of the state.
    high, low = lax.reduce(
        (_high_half(mixed), lax.bitwise_and(mixed, np.uint32(0xFFFF))),
        (zero, zero),
        lambda a, b: (lax.add(a[0], b[0]), lax.add(a[1], b[1])),
        range(mixed.ndim),
    )
    return (high << 16) + low


def _high_half(words: jax.Array) -> jax.Array:
    return lax.shift_right_logical(words, np.uint32(16))
