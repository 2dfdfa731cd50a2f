"""`vmap` over all devices, with each running its own loops."""

import functools
import os
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from meshwright.sharding.guards import guarded
from meshwright.sharding.layout import Layout
from meshwright.sharding.mesh import as_auto, platform_of
from meshwright.sharding.meshless import call_meshless, trace_meshless
from meshwright.sharding.placement import place, retype
from meshwright.sharding.rewriting import NO_MESH, all_equations
from meshwright.sharding.trees import Leaf, is_array, is_tracing, type_of

_NUMBERS = (bool, int, float, complex)


def sharded_vmap(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    mesh: Mesh | None = None,
    *,
    axis_name: Hashable | None = None,
) -> Callable[..., Any]:
    """`jax.vmap(fn, in_axes, out_axes)`, with the batch shared out over a mesh, or over all devices.

    The batch may have any size, and it compiles as `jit` does, with every non-array argument static.
    Across hosts, each gives the whole batch and gets the whole result.
    With `axis_name`, or keys of another kind than JAX's default, the items depend on each other.
    The compiler then splits one `vmap` of the whole batch, so the devices' loops run in step.

    >>> sharded_vmap(lambda x, power: x**power, in_axes=(0, None))(jnp.arange(3), 2)
    Array([0, 1, 4], dtype=int32)
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    compiled = jax.jit(functools.partial(_run, fn, out_axes, axis_name), static_argnums=(0, 1, 2))

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        context = jax.sharding.get_abstract_mesh()
        inputs, arrays = _Structure.of((args, kwargs), (in_axes, 0), "in_axes")
        _check_sizes((args, kwargs), inputs, arrays)
        if is_tracing():
            chosen: Any = mesh or (context if not context.empty else _mesh_of(arrays) or _all_devices())
            run = functools.partial(compiled, as_auto(chosen), inputs, False)
            if context.explicit_axes or any(jax.typeof(x).sharding.mesh.explicit_axes for x in arrays):
                with jax.sharding.use_abstract_mesh(chosen.abstract_mesh):
                    outputs, results = jax.sharding.auto_axes(run, out_sharding=PartitionSpec())(arrays)
            else:
                outputs, results = run(arrays)
            return outputs.fill(results)
        chosen = mesh or (_all_devices() if context.empty else jax.sharding.get_mesh())
        auto = as_auto(chosen)
        with jax.set_mesh(None):
            placed = [_onto(auto, array, axis) for array, axis in zip(arrays, inputs.axes, strict=True)]
            outputs, results = compiled(auto, inputs, auto.is_multi_process, placed)
        return outputs.fill(results if chosen == auto else [retype(x, chosen) for x in results])

    return mapped


@dataclass(frozen=True)
class _Static:
    """Lets any value be part of a `jit` key. One that cannot be hashed counts by its identity."""

    key: Any
    value: Any = field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "_Static":
        try:
            hash(value)
        except TypeError:
            return cls(id(value), value)
        return cls((type(value), value), value)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Structure:
    """A tree without its arrays, and the axis that each array is mapped along."""

    treedef: Any
    others: tuple[_Static | None, ...]
    axes: tuple[int | None, ...]

    @classmethod
    def of(cls, tree: Any, axes: Any, name: str) -> tuple["_Structure", list[Any]]:
        flat_axes: list[int | None] = []

        def spread(axis: int | None, subtree: Any) -> None:
            if axis is not None and any(type(leaf) in (int, float) for leaf in jax.tree.leaves(subtree)):
                raise ValueError("a Python number has no axis to map. Use an array, or None for its axis")
            flat_axes.extend(axis for leaf in jax.tree.leaves(subtree) if is_array(leaf))

        try:
            jax.tree.map(spread, axes, tree, is_leaf=lambda axis: axis is None)
        except ValueError as error:
            raise ValueError(f"{name} does not match the values that it is for: {error}") from None
        leaves, treedef = jax.tree.flatten(tree)
        others = tuple(None if is_array(leaf) else _Static.of(leaf) for leaf in leaves)
        return cls(treedef, others, tuple(flat_axes)), [leaf for leaf in leaves if is_array(leaf)]

    def fill(self, arrays: list[Any]) -> Any:
        remaining = iter(arrays)
        return self.treedef.unflatten(
            next(remaining) if other is None else other.value for other in self.others
        )


def _run(
    fn: Callable[..., Any],
    out_axes: Any,
    axis_name: Hashable | None,
    mesh: Any,
    inputs: _Structure,
    gather: bool,
    arrays: list[jax.Array],
) -> tuple[_Structure, list[jax.Array]]:
    arrays = [
        x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, inputs.axes, strict=True)
    ]
    size = next(len(x) for x, axis in zip(arrays, inputs.axes, strict=True) if axis is not None)
    trace = functools.partial(_trace, fn, out_axes, axis_name, inputs, arrays)
    is_coupled = axis_name is not None
    if not is_coupled:
        program, outputs = trace(-(-size // mesh.size))
        is_coupled = _draws_for_whole_batch(program)
    if is_coupled:
        program, outputs = trace(size)
    if any(jax.typeof(constant).sharding.mesh.explicit_axes for constant in program.consts):
        raise ValueError("fn closes over an array on an Explicit mesh. Pass it in, with None in in_axes.")

    if is_coupled:
        layout = Layout.of(mesh).with_axes(batch=tuple(mesh.axis_names))
        # Unmapped inputs are replicated, so that the batch is the only split that XLA meets.
        arrays = [layout.pin(x, _spec(mesh, axis)) for x, axis in zip(arrays, inputs.axes, strict=True)]
        program = ClosedJaxpr(program.jaxpr, [layout.pin(x, PartitionSpec()) for x in program.consts])
        wrap = functools.partial(guarded, layout=layout, platform=platform_of(mesh))
        results = call_meshless(program, arrays, wrap)
    else:
        results = _by_shares(program, mesh, inputs, outputs, arrays, size)
    results = [
        x if axis is None else jnp.moveaxis(x[:size], 0, axis)
        for x, axis in zip(results, outputs.axes, strict=True)
    ]
    if gather:
        results = jax.lax.with_sharding_constraint(results, NamedSharding(mesh, PartitionSpec()))
    return outputs, results


def _by_shares(
    program: ClosedJaxpr, mesh: Any, inputs: _Structure, outputs: _Structure, arrays: list[Any], size: int
) -> list[jax.Array]:
    """Each device runs `program` on its share. The results have rows of padding after the first `size`."""
    if padding := -size % mesh.size:
        # Padding repeats the last input, because `fn` might never terminate on a made-up one.
        filled = np.minimum(np.arange(size + padding), size - 1)
        arrays = [x if axis is None else x[filled] for x, axis in zip(arrays, inputs.axes, strict=True)]
    wrap = functools.partial(guarded, layout=Layout.of(NO_MESH), platform=platform_of(mesh))
    return jax.shard_map(
        lambda constants, arrays: call_meshless(ClosedJaxpr(program.jaxpr, constants), arrays, wrap),
        mesh=mesh,
        in_specs=(PartitionSpec(), [_spec(mesh, axis) for axis in inputs.axes]),
        out_specs=[_spec(mesh, axis) for axis in outputs.axes],
        check_vma=False,
    )(program.consts, arrays)


def _spec(mesh: Any, axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(mesh.axis_names)


def _draws_for_whole_batch(program: ClosedJaxpr) -> bool:
    """Under `vmap`, `rbg` draws for the whole batch from its first key. Any key but JAX's default may too."""
    for eqn in all_equations(program):
        types = {str(getattr(x.aval, "dtype", "")) for x in eqn.invars}
        if eqn.primitive.name == "rng_bit_generator" or any(
            x.startswith("key<") for x in types - {"key<fry>"}
        ):
            return True
    return False


def _trace(
    fn: Callable[..., Any],
    out_axes: Any,
    axis_name: Hashable | None,
    inputs: _Structure,
    arrays: list[jax.Array],
    rows: int,
) -> tuple[ClosedJaxpr, _Structure]:
    """`vmap` of `fn` over `rows` items, as if for one device, with every mapped axis first."""
    found: list[_Structure] = []

    def one(*arrays: jax.Array) -> tuple[list[Any], list[Any]]:
        args, kwargs = inputs.fill(list(arrays))
        result = jax.tree.map(lambda x: jnp.asarray(x) if type(x) in _NUMBERS else x, fn(*args, **kwargs))
        outputs, results = _Structure.of(result, out_axes, "out_axes")
        found.append(outputs)
        pairs = list(zip(results, outputs.axes, strict=True))
        return [x for x, axis in pairs if axis is not None], [x for x, axis in pairs if axis is None]

    def many(*arrays: jax.Array) -> list[jax.Array]:
        in_axes = tuple(None if axis is None else 0 for axis in inputs.axes)
        mapped, unmapped = map(iter, jax.vmap(one, in_axes, (0, None), axis_name)(*arrays))
        return [next(unmapped if axis is None else mapped) for axis in found[0].axes]

    shapes = [
        type_of(x) if axis is None else type_of(x).update(shape=(rows, *x.shape[1:]))
        for x, axis in zip(arrays, inputs.axes, strict=True)
    ]
    return trace_meshless(many, *shapes), found[0]


def _check_sizes(tree: Any, inputs: _Structure, arrays: list[Any]) -> None:
    paths = [path for path, leaf in jax.tree.leaves_with_path(tree) if is_array(leaf)]
    sizes: dict[int, str] = {}
    for path, array, axis in zip(paths, arrays, inputs.axes, strict=True):
        if axis is not None:
            name = "argument " + jax.tree_util.keystr(path[1:], simple=True, separator="/")
            if not -array.ndim <= axis < array.ndim:
                raise ValueError(f"{name}, of shape {array.shape}, has no axis {axis}. Use None in in_axes.")
            sizes.setdefault(array.shape[axis], name)
    if len(sizes) != 1:
        found = ", ".join(f"{name} has {size}" for size, name in sizes.items()) or "none is mapped"
        raise ValueError(f"The mapped arrays must have one size along their axes, but {found}.")


def _mesh_of(arrays: list[Any]) -> AbstractMesh | None:
    return next((mesh for x in arrays if not (mesh := jax.typeof(x).sharding.mesh).empty), None)


def _onto(mesh: Mesh, array: Any, axis: int | None) -> Any:
    spec = PartitionSpec()
    if axis is not None and array.shape[axis] % mesh.size == 0:
        spec = PartitionSpec(*[None] * (axis % array.ndim), mesh.axis_names)
    return place(Leaf((), array), NamedSharding(mesh, spec))


def _all_devices() -> Mesh:
    devices, cores = jax.devices(), os.cpu_count() or 1
    if len(devices) == 1 and devices[0].platform == "cpu" and cores > 1:
        message = f"sharded_vmap has one device. To use all cores, start with JAX_NUM_CPU_DEVICES={cores}."
        warnings.warn(message, stacklevel=3)
    return Mesh(np.array(devices), ("batch",))
