"""Rotary position embeddings. Feature `i` pairs with feature `i + pairs`, as in Hugging Face."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rotation(NamedTuple):
    """Each is f32 `[batch, sequence, 1, pairs]`."""

    cos: jax.Array
    sin: jax.Array


def rotation(positions: jax.Array, frequencies: np.ndarray | jax.Array, amplitude: float = 1.0) -> Rotation:
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies.astype(np.float32)
    # Without the barrier, XLA computes the sines again for every head of every layer.
    return jax.lax.optimization_barrier(Rotation(amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)))


def rotate(x: jax.Array, by: Rotation) -> jax.Array:
    """`x` is `[batch, sequence, heads, head_width]`. Features beyond the pairs stay as they are."""
    pairs = by.cos.shape[-1]
    cuts = [cut for cut in (pairs, 2 * pairs) if cut < x.shape[-1]]
    first, second, *rest = jnp.split(x.astype(jnp.float32), cuts, axis=-1)
    turned = [first * by.cos - second * by.sin, second * by.cos + first * by.sin, *rest]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)
