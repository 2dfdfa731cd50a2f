"""Reads a `while` loop's trip count from its code, by running only the part that decides when it ends."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from meshwright.planner.graph.jaxprs import bind, needed_inputs, pruned

_MOST_TRIPS = 10**7
_MOST_ELEMENTS = 1024


class Constants:
    """The small values of a graph that depend on no argument. Each is computed only if a loop asks for it."""

    def __init__(self) -> None:
        self._known: dict[int, Any] = {}
        self._recipes: dict[int, tuple[JaxprEqn, Sequence[int], Sequence[int]]] = {}

    def __contains__(self, value: int) -> bool:
        return value in self._known or value in self._recipes

    def __getitem__(self, value: int) -> Any:
        pending = [value]
        while pending:
            if pending[-1] in self._known:
                pending.pop()
                continue
            eqn, operands, results = self._recipes[pending[-1]]
            if missing := [operand for operand in operands if operand not in self._known]:
                pending += missing
            else:
                self._known.update(zip(results, bind(eqn, [self._known[x] for x in operands]), strict=True))
        return self._known[value]

    def give(self, value: int, array: Any) -> None:
        if not isinstance(array, jax.core.Tracer) and _is_small(array):
            self._known[value] = array

    def derive(self, eqn: JaxprEqn, operands: Sequence[int], results: Sequence[int]) -> None:
        is_known = not eqn.effects and all(operand in self for operand in operands)
        if is_known and all(_is_small(result.aval) for result in eqn.outvars):
            self._recipes.update(dict.fromkeys(results, (eqn, operands, results)))

    def copy(self, source: int, target: int) -> None:
        if source in self._known:
            self._known[target] = self._known[source]
        elif source in self._recipes:
            eqn, operands, results = self._recipes[source]
            self._recipes[target] = (eqn, operands, [target if x == source else x for x in results])


def trip_count(eqn: JaxprEqn, operands: Sequence[int], constants: Constants) -> int | None:
    """The loop's trip count. None if it depends on an argument or a large array, or seems endless."""
    test, body = (_without_effects(eqn.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
    of_test, of_body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    tested = needed_inputs(test, [True])
    carried = tested[of_test:]
    while True:
        needed = needed_inputs(body, carried)
        if (more := [a or b for a, b in zip(carried, needed[of_body:], strict=True)]) == carried:
            break
        carried = more
    wanted = [*tested[:of_test], *needed[:of_body], *carried]
    if any(is_wanted and value not in constants for is_wanted, value in zip(wanted, operands, strict=True)):
        return None
    test, body = pruned(test), pruned(body, carried)
    if test.effects or body.effects:
        return None

    def count(given: list[Any]) -> jax.Array:
        def goes_on(state: tuple[jax.Array, list[Any]]) -> jax.Array:
            return (state[0] < _MOST_TRIPS) & jnp.any(_call(test, given[:of_test] + state[1])[0])

        def step(state: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
            after = iter(_call(body, given[of_test : of_test + of_body] + state[1]))
            return state[0] + 1, [next(after) if is_carried else None for is_carried in carried]

        return jax.lax.while_loop(goes_on, step, (jnp.int32(0), given[of_test + of_body :]))[0]

    with jax.core.eval_context():
        given = [
            constants[value] if is_wanted else None for is_wanted, value in zip(wanted, operands, strict=True)
        ]
        trips = int(jax.jit(count)(given))
    return trips if trips < _MOST_TRIPS else None


def _call(jaxpr: ClosedJaxpr, given: list[Any]) -> list[Any]:
    """Runs `jaxpr`. Arguments that are None are never read, so 0 stands in for them."""
    return jaxpr_as_fun(jaxpr)(*(0 if array is None else array for array in given))


def _without_effects(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Drops the equations with no result, such as `debug.print`. They cannot affect when a loop ends."""
    eqns = [eqn for eqn in jaxpr.eqns if eqn.outvars]
    effects = {effect for eqn in eqns for effect in eqn.effects}
    return ClosedJaxpr(jaxpr.jaxpr.replace(eqns=eqns, effects=effects), jaxpr.consts)


def _is_small(array: Any) -> bool:
    return math.prod(getattr(array, "shape", ())) <= _MOST_ELEMENTS
