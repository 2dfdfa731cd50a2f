"""What the planner needs of jaxprs, in the same form for every supported JAX."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

# The primitives that call one jaxpr once, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "meshwright_meshless": "jaxpr",
}
_LOOPS = {"while": ["cond_jaxpr", "body_jaxpr"], "scan": ["jaxpr"]}


def closed(jaxpr: Any) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def called_parameter(eqn: JaxprEqn) -> str | None:
    key = _CALLS.get(eqn.primitive.name)
    return key if key in eqn.params else None


def inner_parameters(eqn: JaxprEqn) -> list[str]:
    """The parameters that hold a loop's or a call's jaxprs, in the order of a visit's frames."""
    key = called_parameter(eqn)
    return [key] if key else _LOOPS.get(eqn.primitive.name, [])


def inner_jaxprs(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    if eqn.primitive.name == "cond":
        return list(eqn.params["branches"])
    return [closed(eqn.params[key]) for key in inner_parameters(eqn)]


def in_place_of(old: Any, new: ClosedJaxpr) -> Any:
    """`new` as a `ClosedJaxpr` or a bare `Jaxpr`, to match `old`."""
    return new if isinstance(old, ClosedJaxpr) else new.jaxpr


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many operands are constants, and how many are carried. JAX's parameters differ by version."""

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(getattr(a.aval, "ndim", 0) == getattr(b.aval, "ndim", 0) for a, b in pairs)

    body = eqn.params["jaxpr"].jaxpr
    carried = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carried, carried


def sums_in_parts(eqn: JaxprEqn) -> bool:
    """Whether it is a sum that can run on shards, and give a shard or a partial sum of its result."""
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated", "reduce_sum"):
        return False
    result: Any = eqn.outvars[0].aval
    return result.dtype != bool  # JAX's collectives do not add booleans.


def keeps_order(jaxpr: ClosedJaxpr) -> bool:
    """Whether it has ordered callbacks, which JAX runs on one device only."""
    return any("Ordered" in type(effect).__name__ for effect in jaxpr.effects)


def pruned(jaxpr: ClosedJaxpr, outputs: Sequence[bool] | None = None) -> ClosedJaxpr:
    """Removes the equations that `outputs` do not need. All inputs stay."""
    wanted = [True] * len(jaxpr.out_avals) if outputs is None else outputs
    inner = jaxpr.jaxpr
    opened = inner.replace(constvars=(), invars=[*inner.constvars, *inner.invars])
    kept, count = dce_jaxpr(opened, wanted, instantiate=True)[0], len(jaxpr.consts)
    return ClosedJaxpr(kept.replace(constvars=kept.invars[:count], invars=kept.invars[count:]), jaxpr.consts)


def needed_inputs(jaxpr: ClosedJaxpr, outputs: Sequence[bool]) -> list[bool]:
    inner = jaxpr.jaxpr
    opened = inner.replace(constvars=(), invars=[*inner.constvars, *inner.invars])
    return list(dce_jaxpr(opened, outputs)[1][len(jaxpr.consts) :])


def bind(eqn: JaxprEqn, operands: Sequence[Any], params: dict[str, Any] | None = None) -> list[Any]:
    """Runs or traces one equation again."""
    primitive = eqn.primitive
    with eqn.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params or eqn.params))
    return list(results) if primitive.multiple_results else [results]
