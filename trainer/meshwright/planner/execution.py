"""Runs a jaxpr with each value constrained to its planned layout. The compiler writes the collectives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshwright.ops.kernel import Pass, fused
from meshwright.planner.cost.layout_space import PARTIAL, WHOLE, Choice
from meshwright.planner.graph.conversion import PLACEMENTS
from meshwright.planner.graph.jaxprs import (
    bind,
    called_parameter,
    closed,
    in_place_of,
    inner_jaxprs,
    inner_parameters,
    sums_in_parts,
)
from meshwright.planner.graph.nodes import Frame, Visit
from meshwright.planner.graph.primitives import GROUP_LABEL, shapes_of
from meshwright.sharding.guards import GROUP_COUNTS, may_read_own_writes
from meshwright.sharding.layout import names_in
from meshwright.sharding.mesh import platform_of

Parts = tuple[int, ...]
"""The extra leading dimensions of an array that holds each device's partial sum. There is one for each mesh
axis: its size, or 1 if the sum is complete along it."""
_Hoisted = dict[int, Any] | None
"""The closed-over constants that are passed in as arguments, by their values in the graph."""


class Executor:
    """Runs a plan. The result can be differentiated or mapped just as the planned function can.

    That is because loops, branches and custom derivatives are kept, and only their bodies are traced again.
    """

    def __init__(self, jaxpr: ClosedJaxpr, choice: Choice, mesh: Mesh, accumulators: dict[int, int]) -> None:
        self._jaxpr, self._graph, self.mesh = jaxpr, choice.space.graph, mesh
        self._values, self._uses, self._ops = choice.of_values(), choice.of_uses(), choice.of_ops()
        self._deferred: dict[int, Parts] = {}
        self._carries: dict[int, Parts] = {}
        for number, carry in accumulators.items():
            (use,) = self._graph.ops[number].results
            stored = self._values[:, self._graph.uses[use].value]
            if (waits := (self._uses[:, use] == PARTIAL) & (stored == WHOLE)).any():
                parts = self._deferred[number] = tuple(np.where(waits, choice.shape, 1).tolist())
                self._carries[carry] = np.broadcast_shapes(self._carries.get(carry, ()), parts)

    def sharding(self, value: int) -> NamedSharding:
        return NamedSharding(self.mesh, self._spec(self._values[:, value], value))

    def __call__(self, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        graph = self._graph
        arguments = [self._pin(array, value) for array, value in zip(arguments, graph.inputs, strict=True)]
        return self._run(
            self._jaxpr, graph.frame, arguments, dict(zip(graph.constants, constants, strict=True))
        )

    def _run(self, jaxpr: ClosedJaxpr, frame: Frame, arguments: Any, hoisted: _Hoisted = None) -> list[Any]:
        inner = jaxpr.jaxpr
        arrays = dict(zip(inner.invars, arguments, strict=True))
        for variable, array in zip(inner.constvars, jaxpr.consts, strict=True):
            value = frame.values[variable]
            arrays[variable] = self._pin((hoisted or {}).get(value, array), value)

        def read(atom: Any, use: int | None) -> Any:
            return atom.val if isinstance(atom, Literal) else self._move(arrays[atom], use)

        for eqn, visit in zip(inner.eqns, frame.visits, strict=True):
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
                operands = list(map(read, eqn.invars, visit.uses))
                results = self._apply(eqn, visit, operands, hoisted)
                for variable, array in zip(eqn.outvars, results, strict=True):
                    arrays[variable] = self._pin(array, frame.values[variable])
        return list(map(read, inner.outvars, frame.ends))

    def _apply(self, eqn: JaxprEqn, visit: Visit, operands: list[Any], hoisted: _Hoisted) -> list[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in PLACEMENTS:
            return operands
        if eqn.primitive is fused:
            assert visit.op is not None
            return self._pass(params["declared"], visit.op, operands)
        if name == "jit" and hoisted is not None:
            return self._run(params["jaxpr"], visit.frames[0], operands, hoisted)
        if name == "jit":
            return jax.jit(lambda *arrays: self._run(params["jaxpr"], visit.frames[0], arrays))(*operands)
        if name == "cond":
            pairs = zip(params["branches"], visit.frames, strict=True)
            branches = tuple(self._trace(branch, frame, branch.in_avals) for branch, frame in pairs)
            return bind(eqn, operands, params | {"branches": branches})
        if name in ("while", "scan"):
            return self._loop(eqn, visit, operands)
        if key := called_parameter(eqn):
            inner = closed(params[key])
            traced = self._trace(inner, visit.frames[0], list(map(_with_parts, inner.in_avals, operands)))
            return bind(eqn, operands, params | {key: in_place_of(params[key], traced)})
        if name == "pallas_call" and self.mesh.size > 1:  # The compiler refuses to lay out a kernel.
            whole = PartitionSpec()
            mapped = jax.shard_map(
                lambda x: bind(eqn, x), mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False
            )
            return jax.jit(mapped)(operands)
        return bind(eqn, operands) if visit.op is None else self._operation(eqn, visit.op, operands)

    def _operation(self, eqn: JaxprEqn, number: int, operands: list[Any]) -> list[Any]:
        if any(map(_parts, (x.aval for x in eqn.invars), operands)):
            return self._on_parts(eqn, operands)
        if may_read_own_writes(eqn, platform_of(self.mesh)):
            operands[1] = jax.lax.optimization_barrier(operands[1])
        # XLA's partitioner gets some layouts of a grouped convolution wrong, with no error.
        groups = {key: eqn.params[key] for key in GROUP_COUNTS if eqn.params.get(key, 1) > 1}
        if self.mesh.size > 1 and sums_in_parts(eqn) and (groups or self._needs_explicit_sum(number)):
            ways = math.prod(self.mesh.shape[axis] for axis in self._axes(self._ops[:, number], GROUP_LABEL))
            params = eqn.params | {key: count // ways for key, count in groups.items()}
            return self._on_devices(lambda *arrays: bind(eqn, arrays, params), number, operands)
        return list(map(self._pin_as_computed, bind(eqn, operands), self._graph.ops[number].results))

    def _pin_as_computed(self, array: Any, use: int) -> Any:
        """Without this, the compiler would run the operation in the layout that its result moves to."""
        value, labels = self._graph.uses[use].value, self._graph.uses[use].labels
        stored = self._values[:, value]
        summed = [index if index >= 0 and labels[index] is not None else WHOLE for index in stored]
        made = np.where(self._uses[:, use] == PARTIAL, summed, self._uses[:, use])
        return array if (made == stored).all() else self._constrain(array, made, value)

    def _needs_explicit_sum(self, number: int) -> bool:
        """Left to itself, the compiler makes a reduce-scatter an all-reduce or a ring, and both send more."""
        (use,) = self._graph.ops[number].results
        stored = self._values[:, self._graph.uses[use].value]
        return number in self._deferred or bool(((self._uses[:, use] == PARTIAL) & (stored >= 0)).any())

    def _trace(self, jaxpr: ClosedJaxpr, frame: Frame, types: Sequence[Any]) -> ClosedJaxpr:
        def run(*arrays: Any) -> list[Any]:
            values = (frame.values[variable] for variable in jaxpr.jaxpr.invars)
            return self._run(jaxpr, frame, list(map(self._pin, arrays, values)))

        return jax.make_jaxpr(run)(*types)

    def _loop(self, eqn: JaxprEqn, visit: Visit, operands: list[Any]) -> list[Any]:
        """An accumulator is carried as one partial sum for each device. Those are added up after the loop."""
        params, bodies = dict(eqn.params), inner_jaxprs(eqn)
        values = [visit.frames[-1].values[variable] for variable in bodies[-1].jaxpr.invars]
        carried = {}
        for index, value in enumerate(values, len(operands) - len(values)):
            if value in self._carries:
                rank = len(self._graph.values[value].shape)
                parts = _spread(operands[index], self._carries[value], rank)
                operands[index] = carried[value] = self._pin(parts, value)
        for key, body, frame in zip(inner_parameters(eqn), bodies, visit.frames, strict=True):
            types = [
                _with_parts(x.aval, carried[frame.values[x]]) if frame.values[x] in carried else x.aval
                for x in body.jaxpr.invars
            ]
            params[key] = self._trace(body, frame, types)
        return [
            jax.lax.reduce_sum(array, range(len(lead))) if (lead := _parts(variable.aval, array)) else array
            for variable, array in zip(eqn.outvars, bind(eqn, operands, params), strict=True)
        ]

    def _on_parts(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Maps a linear operation over the partial sums that are on their way to an accumulator."""
        parts = np.broadcast_shapes(*map(_parts, (x.aval for x in eqn.invars), operands))
        function: Callable[..., Any] = functools.partial(bind, eqn)
        for _ in parts:
            function = jax.vmap(function)
        (shape,) = shapes_of(eqn.outvars)
        if len(operands) == 2:
            pairs = zip(eqn.invars, operands, strict=True)
            operands = [
                array if _parts(x.aval, array) else jnp.broadcast_to(array, shape) for x, array in pairs
            ]
        return function([_spread(array, parts, len(shape)) for array in operands])

    def _pass(self, declared: Pass, number: int, operands: list[Any]) -> list[Any]:
        letters = enumerate(declared.kernel.splits)
        split = {letter: self._axes(self._ops[:, number], label) for label, letter in letters}
        return self._on_devices(functools.partial(declared.function, split), number, operands)

    def _on_devices(self, function: Callable[..., Any], number: int, operands: list[Any]) -> list[Any]:
        """Runs an operation on each device's share, and then adds up its partial sums."""
        op, uses = self._graph.ops[number], self._graph.uses
        in_specs = tuple(self._spec(self._uses[:, use], uses[use].value) for use in op.operands)
        reductions, out_specs = zip(*map(self._reduction, op.results), strict=True)

        def on_device(*arrays: Any) -> tuple[Any, ...]:
            return tuple(reduce(x) for reduce, x in zip(reductions, function(*arrays), strict=True))

        mapped = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return list(jax.jit(mapped)(*operands))

    def _reduction(self, use: int) -> tuple[Callable[[Any], Any], PartitionSpec]:
        """The function that adds up the devices' partial sums of a result, and the spec of what it gives."""
        value, deferred = self._graph.uses[use].value, self._deferred.get(self._graph.uses[use].op, ())
        spec, partial = list(self._spec(self._uses[:, use], value)), self._axes(self._uses[:, use], PARTIAL)
        scatters = {}
        for dimension, part in enumerate(self.sharding(value).spec):
            if part and not spec[dimension] and set(names_in(part)) <= set(partial):
                scatters[dimension] = spec[dimension] = names_in(part)
        leading = self._leading(deferred)
        summed = tuple(axis for axis in partial if axis not in sum(scatters.values(), tuple(leading)))

        def reduce(array: Any) -> Any:
            for dimension, axes in scatters.items():
                array = jax.lax.psum_scatter(array, axes, scatter_dimension=dimension, tiled=True)
            array = jax.lax.psum(array, summed) if summed else array
            return jax.lax.expand_dims(array, range(len(leading)))

        return reduce, PartitionSpec(*leading, *spec)

    def _pin(self, array: Any, value: int) -> Any:
        return self._constrain(array, self._values[:, value], value)

    def _move(self, array: Any, use: int | None) -> Any:
        if use is None:
            return array
        value = self._graph.uses[use].value
        if (self._uses[:, use] == self._values[:, value]).all():
            return array
        return self._constrain(array, self._uses[:, use], value)

    def _constrain(self, array: Any, dimensions: np.ndarray, value: int) -> Any:
        known = self._graph.values[value]
        if self.mesh.size == 1 or known.bytes == 0 or max(np.shape(array), default=1) == 1:
            return array
        spec = PartitionSpec(*self._leading(_parts(known, array)), *self._spec(dimensions, value))
        return jax.lax.with_sharding_constraint(array, NamedSharding(self.mesh, spec))

    def _leading(self, parts: Parts) -> list[str | None]:
        return [name if size > 1 else None for name, size in zip(self.mesh.axis_names, parts, strict=False)]

    def _spec(self, dimensions: np.ndarray, value: int) -> PartitionSpec:
        rank = len(self._graph.values[value].shape)
        return PartitionSpec(*(self._axes(dimensions, index) or None for index in range(rank)))

    def _axes(self, chosen: np.ndarray, wanted: int) -> tuple[str, ...]:
        pairs = zip(self.mesh.axis_names, chosen, strict=False)
        return tuple(name for name, index in pairs if index == wanted)


def _parts(whole: Any, array: Any) -> Parts:
    """The leading dimensions that `array` has beyond `whole`, its shape in the planned function."""
    shape = getattr(array, "shape", ())
    return shape[: len(shape) - len(getattr(whole, "shape", shape))]


def _with_parts(aval: Any, array: Any) -> Any:
    if not _parts(aval, array):
        return aval
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=aval.weak_type)


def _spread(array: Any, parts: Parts, rank: int) -> Any:
    """Gives an array the leading dimensions `parts`. New partial sums are zero, so the total stays."""
    array = jax.lax.broadcast_to_rank(array, len(parts) + rank)
    shape, zero = parts + array.shape[len(parts) :], jnp.zeros((), array.dtype)
    for axis, (old, new) in enumerate(zip(array.shape, parts, strict=False)):
        if old < new:
            array = jnp.where(jax.lax.broadcasted_iota(np.int32, shape, axis) == 0, array, zero)
    return array
