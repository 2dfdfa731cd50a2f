"""A matrix product whose gradient suits XLA's CPU backend.

That backend multiplies only with the summed dimension last on the left, so a weight's gradient needs one
operand transposed. Left alone it picks the larger, and computes that operand again inside the strided copy.
"""

import math

import jax
from jax.lax import optimization_barrier


def tensordot(x: jax.Array, weight: jax.Array, inputs: int) -> jax.Array:
    size = math.prod(weight.shape[:inputs])
    product = _product(x.reshape(-1, size), weight.reshape(size, -1))
    return product.reshape(x.shape[: x.ndim - inputs] + weight.shape[inputs:])


@jax.custom_vjp
def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x @ weight


def _forward(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    x = optimization_barrier(x)
    return x @ weight, (x, weight)


def _backward(saved: tuple[jax.Array, jax.Array], slope: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, weight), slope = saved, optimization_barrier(slope)
    if x.shape[1] <= slope.shape[1]:
        return slope @ weight.T, optimization_barrier(x.T) @ slope
    return slope @ weight.T, (optimization_barrier(slope.T) @ x).T


_product.defvjp(_forward, _backward)
