"""Creating a tree that is sharded from the start."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshwright.sharding.choose_layout import Chooser, Rules
from meshwright.sharding.guards import guarded, with_local_sums
from meshwright.sharding.mesh import as_auto, platform_of
from meshwright.sharding.placement import place, retype
from meshwright.sharding.trees import Leaf, Skeleton, type_of

Specs = list[PartitionSpec]

_CPU_OPTIONS: dict[str, Any] = {
    # This runs once, and LLVM's full effort on random number generators takes longer than a step's.
    "xla_backend_optimization_level": 1,
    # Random numbers need scratch space on CPU. This scheduler puts it where the moments go afterwards.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def init_sharded(init_fn: Callable[..., Any], *args: Any, mesh: Mesh, rules: Rules = None) -> Any:
    """`init_fn(*args)`, with each array made where `shardings_for` puts it, and never whole on one device.

    Pass existing weights in `args`, from the host or already on the mesh: what `init_fn` closes over is
    copied into the program.

    >>> model = init_sharded(lambda: nnx.Linear(4096, 4096, rngs=nnx.Rngs(0)), mesh=mesh)
    >>> moments = init_sharded(optax.adam(1e-3).init, model, mesh=mesh)
    """
    return ShardedInit(init_fn, args, mesh, rules).run()


class ShardedInit:
    """An init function, traced and laid out. Its arguments and its mesh's devices need not be real yet."""

    def __init__(self, init_fn: Callable[..., Any], args: tuple[Any, ...], mesh: Mesh, rules: Rules) -> None:
        chooser = Chooser(mesh, rules)
        self._init_fn, self._mesh, self._inputs = init_fn, mesh, Skeleton(args)
        self.layout = chooser.layout
        # An init function is written for one device, so whatever the mesh's mode, the compiler lays it out.
        self._auto = as_auto(mesh)
        self._input_shapes = list(map(type_of, self._inputs.arrays))
        traces = []

        def probe(arrays: list[jax.Array]) -> list[jax.Array]:
            traces.append((arrays, self._call(arrays)))
            return traces[0][1].arrays

        with jax.set_mesh(None):
            shapes = jax.eval_shape(probe, self._input_shapes)
        arguments, result = traces[0]
        self.result = Skeleton(result.fill(shapes))
        outputs = {id(array): index for index, array in enumerate(result.arrays)}
        self._input_specs, self.specs = self._choose(chooser, [outputs.get(id(x)) for x in arguments])

    def trace(self, only: Sequence[int] | None = None) -> jax.stages.Traced:
        """Traces the function as one from a list of the arguments' arrays to a list of the result's.

        With `only`, it makes just the arrays that have those numbers.
        """
        numbers = range(len(self.specs)) if only is None else only

        def make(arguments: list[jax.Array]) -> list[jax.Array]:
            arrays = self._call(arguments).arrays
            return [arrays[number] for number in numbers]

        inputs = [NamedSharding(self._auto, spec) for spec in self._input_specs]
        outputs = [NamedSharding(self._auto, self.specs[number]) for number in numbers]
        layout = dataclasses.replace(self.layout, mesh=self._auto)
        function = guarded(with_local_sums(make, self._auto), layout, platform_of(self._mesh))
        jitted = jax.jit(function, in_shardings=(inputs,), out_shardings=outputs)
        with jax.set_mesh(None), layout.active():
            return jitted.trace(self._input_shapes)

    def compile(self, only: Sequence[int] | None = None) -> jax.stages.Compiled:
        is_cpu = platform_of(self._mesh) == "cpu"
        with jax.set_mesh(None):
            return self.trace(only).lower().compile(_CPU_OPTIONS if is_cpu else None)

    def arrays_by(self, compiled: jax.stages.Compiled) -> list[jax.Array]:
        """Runs a program that `compile` gave."""
        pairs = zip(self._inputs.leaves, self._input_specs, strict=True)
        with jax.set_mesh(None):
            arrays = compiled([place(leaf, NamedSharding(self._auto, spec)) for leaf, spec in pairs])
        return [retype(array, self._mesh) for array in arrays]

    def run(self) -> Any:
        return self.result.fill(self.arrays_by(self.compile()))

    def _call(self, arrays: list[jax.Array]) -> Skeleton:
        # NNX would take a variable's logical axes for mesh axes, and ask for a mesh in the context.
        with nnx.use_eager_sharding(False):
            return Skeleton(self._init_fn(*self._inputs.fill(arrays)))

    def _choose(self, chooser: Chooser, passed_on: list[int | None]) -> tuple[Specs, Specs]:
        """Arguments and results are chosen together, since either may hold the optimizer's parameters.

        `passed_on` says where each argument stands in the result, if it is returned as it came.
        """
        leaves, fixed, places = list(self.result.leaves), {}, []
        for leaf, output in zip(self._inputs.leaves, passed_on, strict=True):
            places.append(len(leaves) if output is None else output)
            if output is None:
                leaves.append(Leaf(leaf.path[1:], leaf.value, leaf.box, max(leaf.optax_depth - 1, 0)))
            sharding = getattr(leaf.value, "sharding", None)
            if isinstance(sharding, NamedSharding) and as_auto(sharding.mesh) == self._auto:
                fixed[places[-1]] = sharding.spec
        specs = chooser.choose(leaves, fixed)
        return [specs[index] for index in places], specs[: len(self.result.leaves)]
