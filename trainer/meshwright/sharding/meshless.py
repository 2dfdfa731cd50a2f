"""A call whose function is differentiated, mapped and lowered as if there were no mesh.

Under a mesh, JAX puts that mesh in every array's type. Solvers such as lineax's compare the types that they
noted when they were traced with those that they meet later, and fail if only some have the mesh.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from meshwright.sharding.rewriting import NO_MESH

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


def trace_meshless(function: Callable[..., Any], *types: Any) -> ClosedJaxpr:
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return jax.make_jaxpr(function)(*types)


def call_meshless(jaxpr: ClosedJaxpr, arrays: Sequence[Any], wrap: Wrapper) -> list[Any]:
    """`wrap` is applied last, to the function and to each of its derivatives, when they are lowered."""
    inner = jaxpr.jaxpr
    names = inner.debug_info._replace(arg_names=None)
    opened = inner.replace(constvars=(), invars=[*inner.constvars, *inner.invars], debug_info=names)
    return _call.bind(*jaxpr.consts, *arrays, jaxpr=ClosedJaxpr(opened, ()), wrap=wrap)


def _lower(context: Any, *operands: Any, jaxpr: ClosedJaxpr, wrap: Wrapper) -> Any:
    with jax.sharding.use_abstract_mesh(NO_MESH):
        lower = mlir.lower_fun(wrap(jaxpr_as_fun(jaxpr)))
        inner = context.replace(avals_in=jaxpr.in_avals, tokens_out=None)
        results = lower(inner, *operands)
    if inner.tokens_out is not None:
        context.set_tokens_out(inner.tokens_out)
    return results


def _derivative(arrays: Any, tangents: Any, jaxpr: ClosedJaxpr, wrap: Wrapper) -> tuple[Any, Any]:
    """One call gives the results and the residuals. A second is linear, so that JAX can transpose it."""
    varied = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    count, structures = len(jaxpr.out_avals), []

    def forward(*arrays: Any) -> list[Any]:
        results, linear = jax.linearize(_of_some(jaxpr, arrays, varied), *(arrays[i] for i in varied))
        residuals, structure = jax.tree.flatten(linear)
        structures.append(structure)
        return [*results, *residuals]

    first = trace_meshless(forward, *jaxpr.in_avals)
    results = call_meshless(first, arrays, wrap)
    results, residuals = results[:count], results[count:]
    floats = [index for index, result in enumerate(results) if jnp.issubdtype(result.dtype, jnp.inexact)]

    def linear(residuals: Any, tangents: Any) -> list[Any]:
        outputs = jax.tree.unflatten(structures[0], residuals)(*tangents)
        return [outputs[index] for index in floats]

    types = [jaxpr.in_avals[index].to_tangent_aval() for index in varied]
    second = trace_meshless(linear, first.out_avals[count:], types)
    outputs = call_meshless(second, [*residuals, *(tangents[index] for index in varied)], wrap)
    is_varied = _reached(second, range(len(residuals), len(second.in_avals)))
    found = {index: x for index, x, varies in zip(floats, outputs, is_varied, strict=True) if varies}
    return results, [found.get(i, ad.Zero(jax.typeof(x).to_tangent_aval())) for i, x in enumerate(results)]


def _transpose(cotangents: Any, *arrays: Any, jaxpr: ClosedJaxpr, wrap: Wrapper) -> list[Any]:
    linear = [index for index, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    known = [index for index in range(len(arrays)) if index not in linear]
    given = [index for index, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]

    def backward(residuals: Any, cotangents: Any) -> Any:
        def forward(*tangents: Any) -> list[Any]:
            results = _of_some(jaxpr, [None] * len(arrays), known + linear)(*residuals, *tangents)
            return [results[index] for index in given]

        return jax.linear_transpose(forward, *(jaxpr.in_avals[index] for index in linear))(cotangents)

    types = [jaxpr.in_avals[index] for index in known], [jaxpr.out_avals[index] for index in given]
    operands = [*(arrays[index] for index in known), *(cotangents[index] for index in given)]
    found = dict(zip(linear, call_meshless(trace_meshless(backward, *types), operands, wrap), strict=True))
    return [found.get(index) for index in range(len(arrays))]


def _mapped(axis: Any, arrays: Any, dimensions: Any, jaxpr: ClosedJaxpr, wrap: Wrapper) -> tuple[Any, Any]:
    mapped = [index for index, dimension in enumerate(dimensions) if dimension is not None]
    uses_name = any(getattr(effect, "name", None) == axis.name for effect in jaxpr.effects)
    if not mapped and not uses_name:
        return call_meshless(jaxpr, arrays, wrap), [None] * len(jaxpr.out_avals)
    results = [0 if is_reached or uses_name else None for is_reached in _reached(jaxpr, mapped)]
    function = jax.vmap(jaxpr_as_fun(jaxpr), tuple(dimensions), results, axis.name, axis.size)
    types = list(jaxpr.in_avals)
    for index in mapped:
        array = jax.typeof(arrays[index])
        types[index] = jax.core.ShapedArray(array.shape, array.dtype, array.weak_type)
    return call_meshless(trace_meshless(function, *types), arrays, wrap), results


def _of_some(jaxpr: ClosedJaxpr, arrays: Sequence[Any], places: Sequence[int]) -> Callable[..., list[Any]]:
    """The jaxpr as a function of the inputs at `places`, with `arrays` for the others."""

    def function(*some: Any) -> list[Any]:
        given = dict(zip(places, some, strict=True))
        return jaxpr_as_fun(jaxpr)(*(given.get(index, array) for index, array in enumerate(arrays)))

    return function


def _reached(jaxpr: ClosedJaxpr, places: Sequence[int]) -> list[bool]:
    """For each output, whether it may depend on the inputs at `places`."""
    reached = {jaxpr.jaxpr.invars[index] for index in places}

    def is_reached(atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in reached

    for eqn in jaxpr.eqns:
        if any(map(is_reached, eqn.invars)):
            reached.update(eqn.outvars)
    return list(map(is_reached, jaxpr.jaxpr.outvars))


def _run(*arrays: Any, **params: Any) -> list[Any]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_call.bind, **params))(*arrays)


_call = Primitive("meshwright_meshless")
_call.multiple_results = True
_call.def_impl(_run)
_call.def_effectful_abstract_eval(lambda *_, jaxpr, wrap: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_call, _lower)
ad.primitive_jvps[_call] = _derivative
ad.primitive_transposes[_call] = _transpose
batching.fancy_primitive_batchers[_call] = _mapped
