"""`parallelize`: plans a function for each new set of shapes, and runs it."""

import functools
import numbers
import os
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from meshwright.ops.target import active_planning, planning
from meshwright.planner.cost.estimate import Costs
from meshwright.planner.cost.layout_space import Space
from meshwright.planner.execution import Executor
from meshwright.planner.graph.accumulators import find_accumulators
from meshwright.planner.graph.conversion import DEFAULT_TRIPS, read
from meshwright.planner.graph.dimensions import successors
from meshwright.planner.graph.jaxprs import keeps_order, pruned
from meshwright.planner.graph.nodes import Graph, Kind
from meshwright.planner.report import Plan, collectives_of, loops_of, size_text, unknown_primitives
from meshwright.planner.search.devices import Devices, callers_mesh
from meshwright.planner.search.layouts import search
from meshwright.sharding.layout import restricted
from meshwright.sharding.placement import place, retype
from meshwright.sharding.rewriting import NO_MESH, all_equations
from meshwright.sharding.trees import Leaf, is_array, is_tracing, type_of


def parallelize(
    fn: Callable[..., Any],
    mesh: Mesh | None = None,
    memory_limit: int | None = None,
    hardware: str | os.PathLike[str] | None = None,
    *,
    devices: Sequence[Any] | None = None,
    default_trips: int = DEFAULT_TRIPS,
) -> "Parallelized":
    """`jax.jit(fn)`, with the layout that is estimated to be quickest within `memory_limit` bytes a device.

    With no `mesh`, it takes that of `jax.set_mesh`, or else chooses a shape for `devices` or for all.
    `hardware` plans as for another chip.
    A `while` loop whose trip count cannot be read from the code is taken to run `default_trips` times.

    >>> fast = parallelize(lambda x, w: jnp.tanh(x @ w), hardware="v5e")
    >>> y = fast(x, w)
    >>> print(fast.plan(x, w))
    """
    if not callable(fn):
        raise TypeError(f"fn: expected a function, got {type(fn).__name__}.")
    if memory_limit is not None and not _is_positive(memory_limit, numbers.Real):
        raise ValueError(f"memory_limit: {memory_limit!r} is not a number of bytes. Use one like 16 * 2**30.")
    if not _is_positive(default_trips, numbers.Integral):
        raise ValueError(f"default_trips: {default_trips!r} is not a count. Use 1 or more.")
    limit = None if memory_limit is None else int(memory_limit)
    return Parallelized(fn, Devices.of(mesh, devices, hardware, limit), int(default_trips))


class Parallelized:
    """Arrays and numbers among the arguments are traced. Anything else is static, and must be hashable."""

    def __init__(self, fn: Callable[..., Any], devices: Devices, default_trips: int) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._devices, self._default_trips = fn, devices, default_trips
        self._programs: dict[Any, _Program] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Inside another plan, this function is planned with it. Under `shard_map` there is only one device.
        if active_planning() or jax.sharding.get_abstract_mesh().manual_axes:
            return self._fn(*args, **kwargs)
        program, arrays = self._program(args, kwargs)
        if not (plan := program.plan).fits and self._devices.given_limit is not None:
            raise ValueError(
                f"memory_limit: no layout fits in {size_text(plan.limit_bytes or 0)} a device. The smallest "
                f"takes {size_text(plan.peak_bytes)}. Raise the limit, or use more devices."
            )
        results = program.trace(arrays) if is_tracing() else program.run(arrays)
        return jax.tree.unflatten(program.results, results)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """It compiles and allocates nothing, so the arguments may be `jax.ShapeDtypeStruct`s."""
        return self._program(args, kwargs)[0].plan

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As `jit` does. The program takes the closed-over constants first, if there are any."""
        program, arrays = self._program(args, kwargs)
        with jax.set_mesh(None):
            return program.jitted.lower(
                *(list(map(type_of, part)) for part in (program.given_constants, arrays))
            )

    def _program(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple["_Program", list[Any]]:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = [leaf for leaf in leaves if _is_traced(leaf)]
        kinds = tuple(type_of(leaf) if _is_traced(leaf) else _Static(leaf) for leaf in leaves)
        mesh = callers_mesh(arrays) if is_tracing() or self._devices.given is None else None
        key = (structure, kinds, mesh, jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision)
        try:
            program = self._programs.get(key)
        except TypeError:
            _refuse_unhashable(args, kwargs)
            raise
        if program is None:
            program = self._new_program(structure, kinds, self._devices.within(mesh))
            if not any(isinstance(array, jax.core.Tracer) for array in program.given_constants):
                self._programs[key] = program
        return program, arrays

    def _new_program(self, structure: Any, kinds: tuple[Any, ...], devices: Devices) -> "_Program":
        def call(*arrays: Any) -> Any:
            remaining = iter(arrays)
            args, kwargs = structure.unflatten(
                x.value if isinstance(x, _Static) else next(remaining) for x in kinds
            )
            return self._fn(*args, **kwargs)

        with planning(devices.platform, will_run=True), jax.sharding.use_abstract_mesh(NO_MESH):
            jaxpr, results = jax.make_jaxpr(call, return_shape=True)(
                *(x for x in kinds if not isinstance(x, _Static))
            )
        jaxpr = pruned(jaxpr)
        # JAX takes one mesh for a whole program, so a `shard_map` inside decides the mesh.
        meshes = (eqn.params["mesh"] for eqn in all_equations(jaxpr) if eqn.primitive.name == "shard_map")
        devices = devices.within(next((x for x in meshes if isinstance(x, Mesh)), None))
        given_mesh = devices.mesh
        devices = devices.only_one() if keeps_order(jaxpr) else devices
        graph = read(jaxpr, self._default_trips)
        inputs = [
            path for path, x in _argument_paths(*structure.unflatten(kinds)) if not isinstance(x, _Static)
        ]
        outputs = [path for path, _ in _paths({"result": results})]
        # A step is called again with its results, so a result that replaces an argument gets its layout.
        placed_as = list(graph.outputs)
        for output, source in successors(graph, inputs, outputs).items():
            placed_as[output] = graph.inputs[source]
            op = graph.add_copy("return", Kind.STORE, 0, graph.outputs[output], placed_as[output])
            graph.frame.ends[output] = op.operands[0]

        accumulators = find_accumulators(jaxpr, graph)
        costs = Costs(Space(graph), devices.machine, deferred=accumulators)
        ranked = search(costs, devices.shapes(), devices.limit)
        best = costs.estimate(devices.from_lead(ranked[0].choice))
        is_split = bool(best.choice.slots.any())
        executor = Executor(jaxpr, best.choice, devices.make_mesh(best.choice.shape, is_split), accumulators)
        constants = [(f"constant {index}",) for index in range(len(graph.constants))]
        named = zip(
            [*inputs, *constants, *outputs], [*graph.inputs, *graph.constants, *placed_as], strict=True
        )
        plan = Plan(
            mesh=dict(executor.mesh.shape),
            hardware=devices.machine.chip.name,
            is_split=is_split,
            seconds=best.seconds,
            unsplit_seconds=next(x for x in ranked if not x.choice.slots.any()).seconds,
            peak_bytes=best.peak_bytes,
            limit_bytes=devices.limit,
            layouts={"/".join(path): executor.sharding(value).spec for path, value in named},
            collectives=collectives_of(best, executor.mesh.axis_names),
            loops=loops_of(graph),
            replicated=unknown_primitives(graph),
            keeps_order=keeps_order(jaxpr),
        )
        return _Program(plan, executor, graph, placed_as, given_mesh, jax.tree.structure(results))


@dataclass(frozen=True)
class _Static:
    value: Any


class _Program:
    def __init__(
        self, plan: Plan, executor: Executor, graph: Graph, outputs: list[int], mesh: Any, results: Any
    ) -> None:
        self.plan, self.executor, self.results = plan, executor, results
        self.mesh = mesh
        """The caller's mesh, with its own axis types, if there is one."""
        self.given_constants = list(graph.constants.values())
        self.constant_shardings = list(map(executor.sharding, graph.constants))
        self.shardings = list(map(executor.sharding, graph.inputs))
        self.result_shardings = list(map(executor.sharding, outputs))

    @functools.cached_property
    def constants(self) -> list[Any]:
        return list(map(_place, self.given_constants, self.constant_shardings))

    @functools.cached_property
    def jitted(self) -> Any:
        inputs = (self.constant_shardings, self.shardings)
        return jax.jit(self.executor.__call__, in_shardings=inputs, out_shardings=self.result_shardings)

    @functools.cached_property
    def inner(self) -> Any:
        """Under an Explicit mesh, the call runs with Auto axes, so that the compiler lays it out."""
        function, explicit = jax.jit(self.executor.__call__), getattr(self.mesh, "explicit_axes", ())
        if not explicit:
            return function
        results = [NamedSharding(self.mesh, restricted(x.spec, explicit)) for x in self.result_shardings]
        return jax.sharding.auto_axes(function, out_sharding=results)

    def run(self, arrays: list[Any]) -> list[Any]:
        with jax.set_mesh(None):
            results = self.jitted(self.constants, list(map(_place, arrays, self.shardings)))
        if self.mesh is None or self.mesh == self.executor.mesh:
            return results
        return [retype(array, self.mesh) for array in results]

    def trace(self, arrays: list[Any]) -> list[Any]:
        if self.mesh is None and self.plan.is_split:
            arrays = list(map(_bring, arrays, self.shardings))
        return self.inner(self.given_constants, arrays)


def _is_positive(number: Any, kind: Any) -> bool:
    return isinstance(number, kind) and not isinstance(number, bool) and 1 <= number < 2**62


def _is_traced(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, bool | int | float | complex)


def _place(array: Any, sharding: Any) -> Any:
    """Python's numbers are left to `jit`, which keeps their weak types."""
    is_there = not is_array(array) or (isinstance(array, jax.Array) and array.sharding == sharding)
    return array if is_there else place(Leaf((), array), sharding)


def _bring(array: Any, sharding: Any) -> Any:
    """Under `grad` alone, an array is concrete, and may be committed to other devices."""
    concrete = array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array
    return (
        jax.device_put(array, sharding) if isinstance(concrete, jax.Array) and concrete.committed else array
    )


def _refuse_unhashable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for path, leaf in _argument_paths(args, kwargs):
        if not _is_traced(leaf) and not isinstance(leaf, Hashable):
            raise TypeError(
                f"{'/'.join(path)}: a {type(leaf).__name__} is neither an array nor hashable. "
                "Make it one of the two, or close over it."
            ) from None


def _argument_paths(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[tuple[str, ...], Any]]:
    return _paths({f"argument {index}": arg for index, arg in enumerate(args)} | kwargs)


def _paths(trees: dict[str, Any]) -> list[tuple[tuple[str, ...], Any]]:
    return [
        ((name, *(jax.tree_util.keystr((key,), simple=True) for key in path)), leaf)
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
