"""In manual mode, refuses a task whose results on a mesh would differ from those on one device."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal
from jax.sharding import AxisType, Mesh

from meshwright.planner.graph.jaxprs import pruned
from meshwright.sharding import Layout
from meshwright.sharding.rewriting import all_equations
from meshwright.sharding.trees import is_key
from meshwright.spec import InputError
from meshwright.spec.mesh_axes import BATCH_AXES, MODEL_AXES
from meshwright.training.device_dependence import COLLECTIVES, Draw, dependence
from meshwright.training.state import State

DISAGREEMENT = (
    "Task.loss: in manual mode, devices that should agree do not. "
    f"Sum what is split over {' and '.join(MODEL_AXES)} with mw.contract or a psum, "
    f"and state with a psum over {' and '.join(BATCH_AXES)}. Or use auto mode."
)

Trace = Callable[[Layout], tuple[ClosedJaxpr, Any]]
"""Traces one device's forward pass in a layout. Gives the jaxpr, and the shapes of the sums and new state."""

_MODEL, _BATCH = "the model", "the batch"
# Devices that repeat the same work may add in another order, as a GPU's scatters do.
_ROUNDING = 1e-5


def check_trace(
    forward: Callable[[State, Any], tuple[Any, State]],
    model: State,
    inputs: Any,
    batch_axes: tuple[str, ...],
    sees_shares: bool,
) -> None:
    """Refuses state and random draws that are wrong in ways that comparing devices at run time can miss.

    `forward` gives one device's sums and changed state. `sees_shares` says that the loss is given arrays
    that are split over the model axes.
    """

    def follow(inputs: Any) -> tuple[dict[str, frozenset[str]], list[Draw]]:
        jaxpr, (_, changed) = jax.make_jaxpr(forward, return_shape=True)(model, inputs)
        of_rows = [frozenset({_BATCH, *batch_axes})] * len(jax.tree.leaves(inputs))
        found = dependence(pruned(jaxpr), [frozenset({_MODEL})] * len(model) + of_rows)
        state = zip(sorted(changed), found.outputs[len(found.outputs) - len(changed) :], strict=True)
        return dict(state), [draw for draw in found.draws if _BATCH not in draw.sources]

    state, own_draws = follow(inputs)
    for name, sources in state.items():
        if apart := tuple(axis for axis in batch_axes if axis in sources):
            raise InputError(
                f"Task.loss: in manual mode, devices that should agree do not: each would make {name} from "
                f"its own rows. Use a psum or pmean over {apart}, or give batch norm axis_name={apart}. "
                "Or use auto mode."
            )

    is_repeated = sees_shares and any(_MODEL in x.sources and math.prod(x.shape) > 1 for x in own_draws)
    if own_draws and batch_axes and not is_repeated:
        # A draw for all rows alike, such as noise on a weight, keeps its shape when there are more rows.
        doubled = jax.tree.map(lambda x: jnp.concatenate([x, x]), inputs)
        try:
            is_repeated = follow(doubled)[1] != own_draws
        except (TypeError, ValueError, AssertionError):  # The loss is written for one number of rows.
            is_repeated = True
    if is_repeated:
        raise InputError(
            "Task.loss: in manual mode, a random stream of the model's own, such as nnx.Dropout's, would not "
            "give each device its part of one device's numbers. Draw from keys, which has one for each row. "
            "Or use auto mode."
        )


def check_row_counts(trace: Trace, layout: Layout) -> None:
    """Refuses state such as `seen + len(x)`. All devices agree on it, and each has counted only its rows."""

    def updates(layout: Layout) -> dict[str, list[Any]]:
        jaxpr, (sums, changed) = trace(layout)
        outputs, found = [None] * len(jax.tree.leaves(sums)) + sorted(changed), {}
        for name in changed:
            part = pruned(jaxpr, [output == name for output in outputs])
            if not any(eqn.primitive.name.startswith(COLLECTIVES) for eqn in all_equations(part)):
                found[name] = _sizes_and_numbers(part)
        return found

    if not (of_own_rows := updates(layout)):
        return
    try:
        of_all_rows = updates(with_copies(layout))
    except (TypeError, ValueError, AssertionError):  # The loss is written for one number of rows.
        return
    for name, update in of_own_rows.items():
        if update != of_all_rows.get(name, update):
            raise InputError(
                f"Task.loss: in manual mode, each device would make {name} from its own number of rows. "
                f"Count them with jax.lax.psum(len(x), {layout.mesh_axes('batch')}). Or use auto mode."
            )


def _sizes_and_numbers(jaxpr: ClosedJaxpr) -> list[Any]:
    """A computation's shapes and literals. If it depends on the number of rows, one of these changes."""
    return [str(x.val) if isinstance(x, Literal) else getattr(x.aval, "shape", None) for x in _atoms(jaxpr)]


def layout_for_whole_batch(trace: Trace, layout: Layout, model_arrays: int, has_weights: bool) -> Layout:
    """The layout for a batch that every device holds whole, so that a `psum` counts each row only once."""
    copies, (jaxpr, _) = with_copies(layout), trace(layout)
    # JAX cannot lower a callback in a program that has two meshes.
    calls_back = any(
        x.primitive.name in ("pure_callback", "io_callback") for x in all_equations(pruned(jaxpr))
    )
    # Our operations gather one weight at a time. `with_copies` gathers all, so it is used only if needed.
    if not (has_weights or calls_back):
        return copies
    of_rows = [frozenset(layout.table["batch"])] * (len(jaxpr.in_avals) - model_arrays)
    # A `psum` of a number, such as `len(x)`, shows in the trace as a changed literal, not a collective.
    sums_rows = dependence(jaxpr, [frozenset[str]()] * model_arrays + of_rows).crossed
    if not sums_rows and _literals(jaxpr) == _literals(trace(copies)[0]):
        return layout
    if calls_back:
        shards = copies.mesh.shape["copies"]
        raise InputError(
            "Task.eval_rows: in manual mode, a loss with both a callback and a collective over rows needs "
            f"batches that the mesh divides. Use a multiple of {shards}. Or use auto mode."
        )
    return copies


def _literals(jaxpr: ClosedJaxpr) -> list[str]:
    return [str(atom.val) for atom in _atoms(jaxpr) if isinstance(atom, Literal)]


def _atoms(jaxpr: ClosedJaxpr) -> list[Any]:
    return [*(atom for eqn in all_equations(jaxpr) for atom in eqn.invars), *jaxpr.jaxpr.outvars]


def with_copies(layout: Layout) -> Layout:
    """The same devices, with those along the batch's axes moved to a new axis that no loss names."""
    mesh, batch_axes = layout.mesh, layout.table["batch"]
    assert isinstance(mesh, Mesh)
    assert mesh.axis_names[: len(batch_axes)] == batch_axes
    sizes = [1 if name in batch_axes else size for name, size in mesh.shape.items()]
    names = ("copies", *mesh.axis_names)
    copies = Mesh(mesh.devices.reshape(-1, *sizes), names, axis_types=(AxisType.Auto,) * len(names))
    return dataclasses.replace(layout, mesh=copies)


def agreed(array: jax.Array, mesh_axes: tuple[str, ...]) -> tuple[jax.Array, jax.Array]:
    """The first device's value of some state, and whether this device's differs by more than rounding."""
    if is_key(array):
        words, differs = agreed(jax.random.key_data(array), mesh_axes)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array)), differs
    is_first = jax.lax.axis_index(mesh_axes) == 0
    first = jax.lax.psum(jnp.where(is_first, array, jnp.zeros_like(array)), mesh_axes).astype(array.dtype)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return first, jnp.any(array != first)
    scale = jnp.max(jnp.abs(first), initial=0, where=jnp.isfinite(first))
    is_close = jnp.isclose(array, first, _ROUNDING, jnp.finfo(jnp.float32).eps * scale, equal_nan=True)
    return first, ~jnp.all(is_close)
