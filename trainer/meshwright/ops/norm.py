"""Normalization, which is computed in f32."""

import jax
import jax.numpy as jnp

from meshwright.ops.linear import gather_for_activations
from meshwright.ops.target import active_target, is_manual
from meshwright.sharding import Weight


def rms_norm(x: jax.Array, scale: Weight, epsilon: float) -> jax.Array:
    """RMSNorm over the last dimension, computed in f32."""
    return normalize(x, scale, None, epsilon, 0, 1)


def normalize(
    x: jax.Array, scale: Weight, bias: Weight | None, epsilon: float, offset: float, dimensions: int
) -> jax.Array:
    """RMSNorm over the last `dimensions`, or with a bias LayerNorm. It scales by `offset + scale`."""

    def mean(values: jax.Array) -> jax.Array:
        own = jnp.mean(values, axis=tuple(range(-dimensions, 0)), keepdims=True)
        if is_manual() and dimensions > 1:  # The norm is over the heads, and this device has only some.
            return jax.lax.pmean(own, active_target().layout.mesh_axes("heads"))
        return own

    wide = x.astype(jnp.float32)
    if bias is not None:
        wide -= mean(wide)
    wide = wide * jax.lax.rsqrt(mean(wide * wide) + epsilon)
    factor = gather_for_activations(scale, jnp.float32)
    wide *= factor + offset if offset else factor
    return (wide if bias is None else wide + gather_for_activations(bias, jnp.float32)).astype(x.dtype)
