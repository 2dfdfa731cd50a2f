"""Starting values. Each depends on the seed and the weight's name alone, and not on the order of creation."""

import zlib

import jax
import jax.numpy as jnp

from meshwright.sharding import Weight

STANDARD_DEVIATION = 0.02


def named_key(key: jax.Array, name: str) -> jax.Array:
    return jax.random.fold_in(key, jnp.uint32(zlib.crc32(name.encode())))


def normal(key: jax.Array, name: str, scale: float = 1.0, **sizes: int) -> Weight:
    """`normal(key, "up", embed=64, mlp=256)` is a 64 by 256 weight with the axes `embed` and `mlp`."""
    values = jax.random.normal(named_key(key, name), tuple(sizes.values()), jnp.float32)
    return Weight(values * (STANDARD_DEVIATION * scale), axes=tuple(sizes))


def ones(size: int) -> Weight:
    """A norm's scale, which is too small to be worth splitting."""
    return Weight(jnp.ones(size, jnp.float32), axes=("norm",))
