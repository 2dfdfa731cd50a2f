"""Matrix products in the forms that suit XLA's CPU backend.

That backend multiplies fast only with the summed dimension last on the left, so a weight's gradient needs one
operand transposed. Left alone it picks the larger, and computes that operand again inside the strided copy.

It also widens bf16 operands to f32, at half the speed on a CPU with bf16 instructions, if either comes
straight from a transpose. In JAX 0.10 it does so too unless the result is f32.
"""

import math

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier


def tensordot(x: jax.Array, weight: jax.Array, inputs: int) -> jax.Array:
    size = math.prod(weight.shape[:inputs])
    product = _product(x.reshape(-1, size), weight.reshape(size, -1))
    return product.reshape(x.shape[: x.ndim - inputs] + weight.shape[inputs:])


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32).astype(left.dtype)


def transposed(x: jax.Array) -> jax.Array:
    """`x.T`. In bf16 it is a copy, whose origin the product that takes it cannot see."""
    return optimization_barrier(x.T.reshape(-1)).reshape(x.T.shape) if x.dtype == jnp.bfloat16 else x.T


@jax.custom_vjp
def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return matmul(x, weight)


def _forward(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    x = optimization_barrier(x)
    return matmul(x, weight), (x, weight)


def _backward(saved: tuple[jax.Array, jax.Array], slope: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, weight), slope = saved, optimization_barrier(slope)
    by_x = jnp.einsum("to,io->ti", slope, weight, preferred_element_type=jnp.float32).astype(x.dtype)
    if x.shape[1] <= slope.shape[1]:
        return by_x, matmul(optimization_barrier(transposed(x)), slope)
    return by_x, matmul(optimization_barrier(transposed(slope)), x).T


_product.defvjp(_forward, _backward)
