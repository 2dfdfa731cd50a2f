"""Rematerialization for a function that does not say where its blocks are."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from meshwright.planner.graph.jaxprs import bind


class _Step(NamedTuple):
    """An equation, with numbers for its variables that are unique across all inlined calls."""

    eqn: JaxprEqn
    operands: list[int]
    results: list[int]


def in_segments(function: Callable[[Any, Any], Any], weights: Any, batch: Any) -> Any:
    """Calls `function` in `jax.checkpoint` segments, which end where the fewest activations are live."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(weights, batch)
    arrays = dict(enumerate(jax.tree.leaves((weights, batch))))
    of_batch = set(range(len(jax.tree.leaves(weights)), len(arrays)))
    steps: list[_Step] = []
    outputs = _inline(jaxpr, list(arrays), arrays, steps, itertools.count(len(arrays)))
    last_use = {number: index for index, step in enumerate(steps) for number in step.operands}
    last_use |= dict.fromkeys(outputs, len(steps))

    for start, end in itertools.pairwise(_cuts(steps, of_batch, last_use)):
        part = steps[start:end]
        read = {number: arrays[number] for step in part for number in step.operands if number in arrays}
        kept = [number for step in part for number in step.results if last_use.get(number, 0) >= end]
        arrays.update(zip(kept, _run_segment(part, read, kept), strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[number] for number in outputs])


def _inline(
    jaxpr: ClosedJaxpr, arguments: list[int], arrays: dict[int, Any], steps: list[_Step], new: Iterator[int]
) -> list[int]:
    def constant(array: Any) -> int:
        arrays[number := next(new)] = array
        return number

    inner = jaxpr.jaxpr
    numbers = dict(
        zip([*inner.invars, *inner.constvars], [*arguments, *map(constant, jaxpr.consts)], strict=True)
    )

    def look_up(atoms: Sequence[Any]) -> list[int]:
        return [constant(atom.val) if isinstance(atom, Literal) else numbers[atom] for atom in atoms]

    for eqn in inner.eqns:
        if eqn.primitive.name == "jit" and _is_plain_call(eqn):
            results = _inline(eqn.params["jaxpr"], look_up(eqn.invars), arrays, steps, new)
        else:
            results = [next(new) for _ in eqn.outvars]
            steps.append(_Step(eqn, look_up(eqn.invars), results))
        numbers.update(zip(eqn.outvars, results, strict=True))
    return look_up(inner.outvars)


def _is_plain_call(eqn: JaxprEqn) -> bool:
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _cuts(steps: list[_Step], of_batch: set[int], last_use: dict[int, int]) -> list[int]:
    """Where segments end. Memory is least when one segment is as large as all the saved activations."""
    made, change = np.zeros(len(steps) + 1), np.zeros(len(steps) + 2)
    for index, step in enumerate(steps):
        if of_batch.isdisjoint(step.operands):
            continue
        of_batch.update(step.results)
        for number, variable in zip(step.results, step.eqn.outvars, strict=True):
            size = math.prod(getattr(variable.aval, "shape", ()))
            made[index + 1] += size
            change[index + 1] += size
            change[last_use.get(number, index) + 1] -= size
    made, live = made.cumsum(), change.cumsum()[:-1]
    usual = np.percentile(live[live > 0], 10) if (live > 0).any() else 0
    length, cuts = 2 * math.sqrt(made[-1] * usual), [0]
    while length and made[-1] - made[cuts[-1]] > 1.5 * length:
        first, last = np.searchsorted(made, made[cuts[-1]] + np.array([0.5, 1.5]) * length)
        cuts.append(int(first + live[first : last + 1].argmin()))
    alone = [i for i, step in enumerate(steps) if step.eqn.primitive.name == "scan" or _has_effects(step.eqn)]
    return sorted({*cuts, *alone, *(index + 1 for index in alone), len(steps)})


def _run_segment(steps: list[_Step], given: dict[int, Any], kept: list[int]) -> list[Any]:
    def run(params: dict[str, Any] | None = None) -> list[Any]:
        arrays = dict(given)
        for step in steps:
            results = bind(step.eqn, [arrays[number] for number in step.operands], params)
            arrays.update(zip(step.results, results, strict=True))
        return [arrays[number] for number in kept]

    eqn = steps[0].eqn  # A callback or a scan is always a segment by itself.
    if _has_effects(eqn):  # A callback must not run twice.
        return run()
    if eqn.primitive.name == "scan":  # Each iteration is rematerialized on its own.
        body = eqn.params["jaxpr"]
        body = jax.make_jaxpr(jax.checkpoint(jaxpr_as_fun(body), prevent_cse=False))(*body.in_avals)
        return run(eqn.params | {"jaxpr": body})
    return jax.checkpoint(run)()


def _has_effects(eqn: JaxprEqn) -> bool:
    """JAX counts the use of a mesh axis as an effect too."""
    return any("NamedAxis" not in type(effect).__name__ for effect in eqn.effects)
