"""What `precision: bf16` does to a task: the operands of products are rounded, and no type changes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh

from meshwright.sharding.rewriting import Replacement, rewritten

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")


def with_bf16_products(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` must include the backward pass, so that custom derivatives' products are found too."""
    return rewritten(function, _rule)


def _rule(eqn: JaxprEqn, _: AbstractMesh) -> Replacement | None:
    if eqn.primitive.name not in _PRODUCTS:
        return None
    # A product that asks for a precision keeps it. JAX's own solvers rely on that.
    if eqn.params["precision"] not in (None, (jax.lax.Precision.DEFAULT,) * 2):
        return None
    # With nothing to sum it is a plain multiplication, as of positions by frequencies. bf16 saves nothing.
    if eqn.primitive.name == "dot_general" and not eqn.params["dimension_numbers"][0][0]:
        return None
    types = {str(getattr(operand.aval, "dtype", None)) for operand in eqn.invars[:2]}
    return functools.partial(_rounded, eqn) if types - {"bfloat16"} == {"float32"} else None


def _rounded(eqn: JaxprEqn, left: jax.Array, right: jax.Array, *others: jax.Array) -> jax.Array:
    result: Any = eqn.outvars[0].aval
    params = eqn.params | {"preferred_element_type": result.dtype}
    return eqn.primitive.bind(left.astype(jnp.bfloat16), right.astype(jnp.bfloat16), *others, **params)
