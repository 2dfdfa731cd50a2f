"""Follows what each value depends on, through a function that is traced for one device of a mesh."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from meshwright.planner.graph.jaxprs import inner_jaxprs, scan_counts
from meshwright.sharding.layout import names_in

Sources = frozenset[str]
"""Names that the caller gave to inputs. A collective over a mesh axis removes that axis's name."""

COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "reduce_scatter", "all_to_all", "ppermute")


@dataclass(frozen=True)
class Draw:
    """One use of a random key."""

    sources: Sources
    """What the key depends on."""
    shape: tuple[int, ...]
    """The lengths of the scans around the draw, then the shape of its random bits."""


@dataclass
class Dependence:
    outputs: list[Sources] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    crossed: Sources = frozenset()
    """The names that some collective removed."""


def dependence(jaxpr: ClosedJaxpr, inputs: Sequence[Sources]) -> Dependence:
    inner, found = jaxpr.jaxpr, Dependence()
    known = dict(zip(inner.invars, inputs, strict=True))

    def look_up(atoms: Sequence[Any]) -> list[Sources]:
        return [frozenset() if isinstance(x, Literal) else known.get(x, frozenset()) for x in atoms]

    for eqn in inner.eqns:
        step = _equation(eqn, look_up(eqn.invars))
        known.update(zip(eqn.outvars, step.outputs, strict=True))
        found.draws += step.draws
        found.crossed |= step.crossed
    found.outputs = look_up(inner.outvars)
    return found


def _equation(eqn: JaxprEqn, operands: list[Sources]) -> Dependence:
    name, params, bodies = eqn.primitive.name, eqn.params, inner_jaxprs(eqn)
    if name == "cond":
        branches = [dependence(body, operands[1:]) for body in bodies]
        outputs = [operands[0].union(*each) for each in zip(*(x.outputs for x in branches), strict=True)]
        crossed = frozenset[str]().union(*(branch.crossed for branch in branches))
        return Dependence(outputs, [draw for branch in branches for draw in branch.draws], crossed)
    if name == "scan":
        found = _loop(bodies[0], operands, *scan_counts(eqn))
        found.draws = [Draw(draw.sources, (params["length"], *draw.shape)) for draw in found.draws]
        return found
    if name == "while":
        of_test, of_body = params["cond_nconsts"], params["body_nconsts"]
        found = _loop(bodies[1], operands[of_test:], of_body, len(eqn.outvars))
        test = dependence(bodies[0], operands[:of_test] + found.outputs)
        outputs = [x | test.outputs[0] for x in found.outputs]
        return Dependence(outputs, found.draws + test.draws, found.crossed | test.crossed)
    if bodies:
        return dependence(bodies[0], operands)
    if name == "optimization_barrier":
        return Dependence(operands)
    sources, crossed = frozenset[str]().union(*operands), frozenset[str]()
    if name.startswith(COLLECTIVES):
        crossed = sources.intersection(names_in(params.get("axes", params.get("axis_name"))))
    found = Dependence([sources - crossed] * len(eqn.outvars), crossed=crossed)
    if name in ("random_bits", "random_gamma", "rng_bit_generator"):
        result: Any = eqn.outvars[-1].aval
        found.draws.append(Draw(operands[0], result.shape))
    return found


def _loop(body: ClosedJaxpr, operands: list[Sources], fixed: int, carried: int) -> Dependence:
    """Iterates to a fixed point. The operands begin with `fixed` constants and `carried` carries."""
    while True:
        found, before = dependence(body, operands), operands[fixed : fixed + carried]
        after = [old | new for old, new in zip(before, found.outputs, strict=False)]
        if after == before:
            return Dependence(after + found.outputs[carried:], found.draws, found.crossed)
        operands = operands[:fixed] + after + operands[fixed + carried :]
