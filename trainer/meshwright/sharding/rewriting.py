"""Replaces chosen operations in a traced function, however deep in loops, branches and calls they lie.

A custom derivative's rule is traced only when it is differentiated, so rewrite a function after `grad`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.sharding import AbstractMesh

Replacement = Callable[..., Any]
"""Computes an equation's one result from its operands. The result must keep its type."""

Rule = Callable[[JaxprEqn, AbstractMesh], Replacement | None]
"""A rule takes an equation and the context mesh there. It returns None to leave the equation as it is."""

NO_MESH = AbstractMesh((), ())


def rewritten(function: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    """Applies `rule` to a function of pytrees of arrays. Call the result under `jit`."""
    return rewritten_by(function, lambda _: rule)


def rewritten_by(function: Callable[..., Any], rule_for: Callable[[ClosedJaxpr], Rule]) -> Callable[..., Any]:
    """As `rewritten`, for a rule that must see the whole function first."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        changed = _Rewriter(rule_for(jaxpr)).parameter(jaxpr, jax.sharding.get_abstract_mesh())
        results = jaxpr_as_fun(changed)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def all_equations(value: Any) -> Iterator[JaxprEqn]:
    """The equations of a jaxpr or a tuple of jaxprs, and of every jaxpr inside."""
    if isinstance(value, tuple):
        for part in value:
            yield from all_equations(part)
    elif isinstance(value, Jaxpr | ClosedJaxpr):
        for eqn in value.eqns:
            yield eqn
            yield from all_equations(tuple(eqn.params.values()))


class _Rewriter:
    """Returns a jaxpr that needs no change as the same object, so that JAX's caches still know it."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._done: dict[tuple[Any, AbstractMesh], Any] = {}

    def parameter(self, value: Any, mesh: AbstractMesh) -> Any:
        if isinstance(value, tuple):
            parts = [self.parameter(part, mesh) for part in value]
            if all(new is old for new, old in zip(parts, value, strict=True)):
                return value
            return getattr(type(value), "_make", tuple)(parts)
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if (value, mesh) not in self._done:
            self._done[value, mesh] = self._jaxpr(value, mesh)
        return self._done[value, mesh]

    def _jaxpr(self, jaxpr: Any, mesh: AbstractMesh) -> Any:
        eqns = [new for eqn in jaxpr.eqns for new in self._equation(eqn, mesh)]
        if len(eqns) == len(jaxpr.eqns) and all(a is b for a, b in zip(eqns, jaxpr.eqns, strict=True)):
            return jaxpr
        if isinstance(jaxpr, ClosedJaxpr):
            return ClosedJaxpr(jaxpr.jaxpr.replace(eqns=eqns), jaxpr.consts)
        return jaxpr.replace(eqns=eqns)

    def _equation(self, eqn: JaxprEqn, outer: AbstractMesh) -> list[JaxprEqn]:
        if eqn.primitive.name == "pallas_call":  # XLA does not compile a kernel's insides.
            return [eqn]
        with eqn.ctx.manager:
            own = jax.sharding.get_abstract_mesh()
            mesh = outer if own.empty else own
            if replacement := self._rule(eqn, mesh):
                return _in_place_of(eqn, jax.make_jaxpr(replacement)(*(x.aval for x in eqn.invars)))
        params = {key: self.parameter(value, mesh) for key, value in eqn.params.items()}
        is_same = all(params[key] is value for key, value in eqn.params.items())
        return [eqn if is_same else eqn.replace(params=params)]


def _in_place_of(old: JaxprEqn, new: ClosedJaxpr) -> list[JaxprEqn]:
    """The equations of `new`, reading and writing the variables of `old`."""
    assert not new.consts
    outer = dict(zip([*new.jaxpr.invars, *new.jaxpr.outvars], [*old.invars, *old.outvars], strict=True))

    def renamed(atoms: Any) -> list[Any]:
        return [atom if isinstance(atom, Literal) else outer.get(atom, atom) for atom in atoms]

    return [
        eqn.replace(invars=renamed(eqn.invars), outvars=renamed(eqn.outvars), source_info=old.source_info)
        for eqn in new.eqns
    ]
