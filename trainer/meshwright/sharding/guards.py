"""Rewrites four operations that XLA can compile to wrong numbers, with no error.

`parallelize` knows every layout and so avoids those cases itself. This is for what the compiler lays out.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from meshwright.sharding.layout import Layout
from meshwright.sharding.rewriting import Replacement, rewritten

GROUP_COUNTS = ("feature_group_count", "batch_group_count")


def guarded(function: Callable[..., Any], layout: Layout, platform: str) -> Callable[..., Any]:
    """Makes a function of pytrees of arrays safe in any layout. Take any derivative inside `function`."""
    return rewritten(function, functools.partial(_guard, layout, platform))


def with_local_sums(function: Callable[..., Any], mesh: Any) -> Callable[..., Any]:
    """Gathers each product's contracted dimensions, on a mesh where XLA might misplace its rows.

    That costs gathers, so it suits init and the optimizer. A loss gathers only its weights.
    """
    if not may_misplace_rows(mesh):
        return function

    def rule(eqn: JaxprEqn, context: AbstractMesh) -> Replacement | None:
        if eqn.primitive.name == "dot_general":
            summed = eqn.params["dimension_numbers"][0]
        elif eqn.primitive.name == "conv_general_dilated":
            summed = [[numbers[1]] for numbers in eqn.params["dimension_numbers"][:2]]
        else:
            return None
        return product_of_gathered(eqn, summed, mesh if context.empty else context)

    return rewritten(function, rule)


def may_misplace_rows(mesh: Any) -> bool:
    """On a mesh of three axes, XLA can give the rows of `x @ w` to the wrong devices.

    It takes a `w` that is split along both dimensions, and a result that is split over the axis that was
    summed, such as `x[data+fsdp, tensor] @ w[tensor, fsdp]` into `[data+fsdp, tensor]`.
    """
    return sum(size > 1 for size in mesh.shape.values()) >= 3


def product_of_gathered(
    eqn: JaxprEqn, dimensions: Sequence[Collection[int]], mesh: Any
) -> Replacement | None:
    """Gathers some dimensions before a product. `dimensions` has the left operand's, then the right's."""
    if not (any(dimensions) and mesh.are_all_axes_auto):
        return None

    def product(*operands: jax.Array) -> jax.Array:
        pairs = zip(operands, dimensions, strict=True)
        return eqn.primitive.bind(*(_whole_along(x, some, mesh) for x, some in pairs), **eqn.params)

    return product


def may_read_own_writes(eqn: JaxprEqn, platform: str) -> bool:
    """On CPU, XLA may fuse an update that reads the same array, and then read what it has just written."""
    return platform == "cpu" and eqn.primitive.name == "dynamic_update_slice"


def _whole_along(array: jax.Array, dimensions: Collection[int], mesh: Any) -> jax.Array:
    """The compiler still chooses how the other dimensions lie."""
    if not dimensions:
        return array
    parts = (None if index in dimensions else PartitionSpec.UNCONSTRAINED for index in range(array.ndim))
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*parts)))


def _guard(layout: Layout, platform: str, eqn: JaxprEqn, context: AbstractMesh) -> Replacement | None:
    if may_read_own_writes(eqn, platform):
        return functools.partial(_update_apart, eqn)
    mesh = layout.mesh if context.empty else context
    if all(size == 1 or name in mesh.manual_axes for name, size in mesh.shape.items()):
        return None
    name = eqn.primitive.name
    if name == "conv_general_dilated" and any(eqn.params[key] > 1 for key in GROUP_COUNTS):
        return functools.partial(_convolve_by_shares, eqn, mesh, layout.mesh_axes("batch"))
    if name == "pad" and mesh.auto_axes and any(map(any, eqn.params["padding_config"])):
        return functools.partial(_pad_whole, eqn, mesh)
    return None


def _update_apart(eqn: JaxprEqn, array: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    return eqn.primitive.bind(array, jax.lax.optimization_barrier(update), *starts, **eqn.params)


def _pad_whole(eqn: JaxprEqn, mesh: Any, array: jax.Array, value: jax.Array) -> jax.Array:
    """The padded dimensions are whole before and after."""
    padded = [index for index, amounts in enumerate(eqn.params["padding_config"]) if any(amounts)]
    result = eqn.primitive.bind(_whole_along(array, padded, mesh), value, **eqn.params)
    return _whole_along(result, padded, mesh)


def _convolve_by_shares(
    eqn: JaxprEqn, mesh: Any, batch_axes: tuple[str, ...], image: jax.Array, kernel: jax.Array
) -> jax.Array:
    """Each device convolves its own rows and groups, so that XLA's partitioner never sees the convolution."""
    on_image, on_kernel, on_result = eqn.params["dimension_numbers"]
    # A kernel's gradient has the groups where the rows usually are. Its rows are features, and are summed.
    is_gradient = eqn.params["batch_group_count"] > 1
    count = "batch_group_count" if is_gradient else "feature_group_count"
    rows_at, groups_at = (on_image[1], on_image[0]) if is_gradient else on_image[:2]

    rows, groups = image.shape[rows_at], eqn.params[count]
    by_rows: tuple[str, ...] = ()
    by_groups: tuple[str, ...] = ()
    free = {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}
    for name, size in free.items():
        if name in batch_axes and rows % size == 0:
            by_rows, rows = (*by_rows, name), rows // size
        elif size > 1 and groups % size == 0:
            by_groups, groups = (*by_groups, name), groups // size

    def spec(split: dict[int, tuple[str, ...]]) -> PartitionSpec:
        return PartitionSpec(*(split.get(dimension) or None for dimension in range(image.ndim)))

    summed, kept = (by_rows, ()) if is_gradient else ((), by_rows)
    of_image = spec({rows_at: by_rows, groups_at: by_groups})
    of_kernel = spec({on_kernel[0]: by_groups, on_kernel[1]: summed})

    def on_device(image: jax.Array, kernel: jax.Array) -> jax.Array:
        result = eqn.primitive.bind(image, kernel, **eqn.params | {count: groups, "out_sharding": None})
        return jax.lax.psum(result, summed) if summed else result

    layout, wanted = Layout.of(mesh), eqn.outvars[0].aval
    result = jax.shard_map(
        on_device,
        mesh=mesh,
        axis_names=set(free),
        in_specs=(of_image, of_kernel),
        out_specs=spec({on_result[0]: kept, on_result[1]: by_groups}),
        check_vma=False,
    )(layout.pin(image, of_image), layout.pin(kernel, of_kernel))
    assert isinstance(wanted, jax.core.ShapedArray)
    return jax.sharding.reshard(result, wanted.sharding) if mesh.explicit_axes else result
