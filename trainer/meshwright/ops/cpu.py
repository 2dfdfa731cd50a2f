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

_TABLE_BLOCK = 512


def tensordot(x: jax.Array, weight: jax.Array, inputs: int) -> jax.Array:
    size = math.prod(weight.shape[:inputs])
    product = _product(x.reshape(-1, size), weight.reshape(size, -1))
    return product.reshape(x.shape[: x.ndim - inputs] + weight.shape[inputs:])


def updated_tensordot(
    x: jax.Array, weight: jax.Array, first: jax.Array, second: jax.Array, inputs: int
) -> jax.Array:
    """`tensordot` with `weight + first @ second`, whose factors' gradients never go through that sum's."""
    size = math.prod(weight.shape[:inputs])
    matrices = weight.reshape(size, -1), first.reshape(size, -1), second.reshape(len(second), -1)
    product = _updated_product(x.reshape(-1, size), *matrices)
    return product.reshape(x.shape[: x.ndim - inputs] + weight.shape[inputs:])


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    return _einsum("ti,io->to", left, right)


def products_with_rows(x: jax.Array, table: jax.Array) -> jax.Array:
    """`x @ table.T` in f32, for a few tokens. A bf16 table is widened block by block, and never whole."""
    block, columns = min(len(table), _TABLE_BLOCK), optimization_barrier(x.T)

    def fill(number: jax.Array, products: jax.Array) -> jax.Array:
        # Both slices are moved back alike where they would pass the end.
        rows = jax.lax.dynamic_slice_in_dim(table, number * block, block).astype(x.dtype)
        own = optimization_barrier(jnp.matmul(rows, columns, preferred_element_type=jnp.float32))
        return jax.lax.dynamic_update_slice_in_dim(products, own.T, number * block, axis=1)

    return jax.lax.fori_loop(0, -(-len(table) // block), fill, jnp.zeros((len(x), len(table)), jnp.float32))


def transposed(x: jax.Array) -> jax.Array:
    """`x.T`. In bf16 it is a copy whose origin a product cannot see. A flat one loses its sharding."""
    return optimization_barrier(x.T[None])[0] if x.dtype == jnp.bfloat16 else x.T


def _einsum(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    dtype = jnp.result_type(left, right)
    summed_in = jnp.float32 if dtype == jnp.bfloat16 else dtype
    return jnp.einsum(formula, left, right, preferred_element_type=summed_in).astype(dtype)


@jax.custom_vjp
def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return matmul(x, weight)


def _forward(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    x = optimization_barrier(x)
    return matmul(x, weight), (x, weight)


def _backward(saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, weight), cotangent = saved, optimization_barrier(cotangent)
    x_gradient = _einsum("to,io->ti", cotangent, weight)
    if x.shape[1] <= cotangent.shape[1]:
        return x_gradient, matmul(optimization_barrier(transposed(x)), cotangent)
    return x_gradient, matmul(optimization_barrier(transposed(cotangent)), x).T


_product.defvjp(_forward, _backward)


@jax.custom_vjp
def _updated_product(x: jax.Array, weight: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    return matmul(x, optimization_barrier(weight + first @ second))


def _updated_forward(x: jax.Array, *matrices: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    x = optimization_barrier(x)
    return _updated_product(x, *matrices), (x, *matrices)


def _updated_backward(saved: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, ...]:
    (x, weight, first, second), cotangent = saved, optimization_barrier(cotangent)
    # The weight's own gradient is dropped from the program if the weight is frozen.
    by_x, by_weight = _backward((x, optimization_barrier(weight + first @ second)), cotangent)
    by_first = optimization_barrier(_einsum("to,ro->rt", cotangent, second)) @ x
    return by_x, by_weight, by_first.T, optimization_barrier((x @ first).T) @ cotangent


_updated_product.defvjp(_updated_forward, _updated_backward)
