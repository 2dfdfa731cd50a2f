"""Keeps a task's activations split by rows, as its plan has them.

Where `fsdp` splits both the rows and a weight of one product, the compiler may keep the weight's split and
move the activations, which can send a hundred times as much.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.sharding import NamedSharding, PartitionSpec

from meshwright.planner.cost.propagation import row_dimensions
from meshwright.planner.graph.conversion import PLACEMENTS, read
from meshwright.planner.graph.jaxprs import bind, in_place_of, inner_jaxprs, inner_parameters
from meshwright.planner.graph.nodes import Frame
from meshwright.sharding import Layout

PRODUCTS = ("dot_general", "conv_general_dilated")
_ENTERED = ("jit", "remat2", "scan", "while")


def split_by_rows(layout: Layout, function: Callable[[Any, Any], Any], weights: Any, batch: Any) -> Any:
    """Calls `function` with each product's result split by rows, unless it shards any array itself."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(weights, batch)
    graph, is_placed = read(jaxpr), any(_contains(eqn, PLACEMENTS - {"device_put"}) for eqn in jaxpr.eqns)
    rows = row_dimensions(graph, graph.inputs[len(jax.tree.leaves(weights)) :])

    def hold(array: jax.Array, value: int) -> jax.Array:
        if is_placed or (found := rows[value]) is None or array.shape[found] % layout.shards("batch"):
            return array
        parts = [PartitionSpec.UNCONSTRAINED] * array.ndim
        spec = PartitionSpec(*parts[:found], layout.mesh_axes("batch"), *parts[found + 1 :])
        return jax.lax.with_sharding_constraint(array, NamedSharding(layout.mesh, spec))

    def run(jaxpr: ClosedJaxpr, frame: Frame, *arguments: Any) -> list[Any]:
        inner = jaxpr.jaxpr
        arrays = dict(zip([*inner.constvars, *inner.invars], [*jaxpr.consts, *arguments], strict=True))

        def look_up(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else arrays[atom]

        for eqn, visit in zip(inner.eqns, frame.visits, strict=True):
            name, params = eqn.primitive.name, dict(eqn.params)
            if name in _ENTERED and _contains(eqn, PRODUCTS):
                for key, body, its in zip(
                    inner_parameters(eqn), inner_jaxprs(eqn), visit.frames, strict=True
                ):
                    traced = jax.make_jaxpr(functools.partial(run, body, its))(*body.in_avals)
                    params[key] = in_place_of(params[key], traced)
            results = bind(eqn, list(map(look_up, eqn.invars)), params)
            if name in PRODUCTS:
                results = [hold(results[0], frame.values[eqn.outvars[0]])]
            arrays.update(zip(eqn.outvars, results, strict=True))
        return list(map(look_up, inner.outvars))

    results = run(jaxpr, graph.frame, *jax.tree.leaves((weights, batch)))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _contains(eqn: JaxprEqn, names: Collection[str]) -> bool:
    inside = (inner for jaxpr in inner_jaxprs(eqn) for inner in jaxpr.eqns)
    return eqn.primitive.name in names or any(_contains(inner, names) for inner in inside)
