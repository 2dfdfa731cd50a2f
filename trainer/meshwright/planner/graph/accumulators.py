"""Sums that a loop only adds to, such as the gradient of a recurrent net's weights.

Each device can keep its own partial sum, so that the devices reduce it once, after the last trip.
"""

from collections.abc import Iterator

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from meshwright.planner.graph.jaxprs import inner_jaxprs, sums_in_parts
from meshwright.planner.graph.nodes import Frame, Graph, Op, Visit

_ADDS = ("add", "add_any")
LINEAR = (*_ADDS, "transpose", "convert_element_type")


def find_accumulators(jaxpr: ClosedJaxpr, graph: Graph) -> dict[int, int]:
    """Maps each operation whose result is only added to a loop's carry to that carry."""
    readers, visits = graph.readers(), list(_visits(jaxpr, graph.frame))
    sums = {visit.op for eqn, visit in visits if sums_in_parts(eqn)}
    # A custom derivative rule expects reduced values, so no value inside one may stay a partial sum.
    customs = (frame for eqn, visit in visits if "custom" in eqn.primitive.name for frame in visit.frames)
    sealed = {value for frame in customs for value in frame.values.values()}
    makers = {value: number for number, op in enumerate(graph.ops) for value in graph.results_of(op)}

    def sole_reader(value: int, loop: int) -> Op | None:
        inside = [op for op in readers[value] if _lies_in(graph, op.scope, loop)]
        is_float = (dtype := graph.values[value].dtype) is not None and jnp.issubdtype(dtype, jnp.inexact)
        is_plain = is_float and value not in sealed and len(inside) == 1 and inside[0].scope == loop
        return inside[0] if is_plain else None

    def size(value: int) -> list[int]:
        """The sorted shape. Comparing these excludes a term that is broadcast on its way to the carry."""
        return sorted(graph.values[value].shape)

    def terms(value: int, loop: int) -> Iterator[int]:
        pending = [value]
        while pending:
            value = pending.pop()
            if value not in makers or not sole_reader(value, loop):
                continue
            op = graph.ops[makers[value]]
            if op.scope == loop and makers[value] in sums:
                yield makers[value]
            elif op.scope == loop and op.name in LINEAR:
                pending += [operand for operand in graph.operands_of(op) if size(operand) == size(value)]

    found: dict[int, int] = {}
    for leave in graph.ops:
        if leave.name != "leave" or graph.scopes[leave.scope].kind == "branch":
            continue
        (value,) = (carry,) = graph.results_of(leave)
        while (op := sole_reader(value, leave.scope)) and op.name in _ADDS:
            (value,) = graph.results_of(op)
        if op is leave:
            found |= dict.fromkeys(terms(value, leave.scope), carry)
    return found


def _lies_in(graph: Graph, scope: int, outer: int) -> bool:
    while scope > outer:
        scope = graph.scopes[scope].parent
    return scope == outer


def _visits(jaxpr: ClosedJaxpr, frame: Frame) -> Iterator[tuple[JaxprEqn, Visit]]:
    for eqn, visit in zip(jaxpr.eqns, frame.visits, strict=True):
        yield eqn, visit
        for inner, inner_frame in zip(inner_jaxprs(eqn), visit.frames, strict=False):
            yield from _visits(inner, inner_frame)
