"""The description of the hardware and settings that a program is traced for."""

import contextlib
import typing
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import jax
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import DTypeLike

from meshwright.hardware import Platform
from meshwright.ops.tpu import Tuning
from meshwright.planner.graph.kernels import active_planning
from meshwright.sharding import Layout, Weight
from meshwright.sharding.layout import names_in

_active: ContextVar["Target | None"] = ContextVar("target", default=None)


@dataclass(frozen=True)
class Target:
    """Operations read this, and never `jax.devices()`, so a step compiles for chips that are not here."""

    layout: Layout
    platform: Platform
    dtype: DTypeLike | None = None
    """What to compute in. None is each weight's own type."""
    remat: str = "none"
    rounds_operands: bool = False
    """Whether products take their operands in bf16, while every result stays in `dtype`. It is for tasks."""
    exact: bool = False
    """Left alone, TPUs multiply f32 as bf16, and GPUs as TF32."""
    sequence_axes: tuple[str, ...] = ()
    """The mesh axes that split a built-in model's residual stream along the sequence."""
    vocabulary_axes: tuple[str, ...] = ()
    """The mesh axes that split the batch, and in a built-in model's loss the vocabulary in its place."""
    sums_in_f32: bool = False
    """Whether the devices add up their weights' gradients in f32, and not in `dtype`."""
    stacks_in_bf16: bool = False
    """Whether the layers' gradients stay in bf16 until the optimizer reads them."""
    compute_capability: float = 0.0
    """Of a GPU."""
    tuning: Tuning = field(default_factory=Tuning)
    """Of a TPU. Whoever sets it must compile with its options."""
    refused: frozenset[tuple[str, int]] = frozenset()
    """The attention kernels that failed to compile on the chip, each with its heads' width."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self.layout.active())
                if self.exact and self.platform != "cpu":
                    stack.enter_context(jax.default_matmul_precision("highest"))
                yield
        finally:
            _active.reset(token)

    def split_of(self, weight: Weight) -> list[tuple[str, ...]]:
        """The mesh axes that split each dimension."""
        if is_manual():  # Shapes are one device's here, so the step has written the split on the weight.
            return list(weight.get_metadata().get("split", [()] * weight.ndim))
        return [names_in(part) for part in self.layout.spec(weight.axes, weight.shape)]

    def on_each_device(
        self,
        function: Callable[..., jax.Array],
        inputs: Sequence[tuple[jax.Array, PartitionSpec]],
        output: PartitionSpec,
    ) -> jax.Array:
        """Runs a function that is written for one device's share, with its own collectives, in any mode."""
        layout = self.layout
        if layout.mesh.size == 1 or is_manual():
            return function(*(array for array, _ in inputs))
        # Gradients are summed over each mesh axis that a spec leaves out, so those of size 1 are named too.
        trivial = tuple(name for name, size in layout.mesh.shape.items() if size == 1)
        specs = tuple(PartitionSpec(names_in(spec[0]) + trivial or None, *spec[1:]) for _, spec in inputs)
        context = jax.sharding.get_abstract_mesh()
        mesh = layout.mesh if context.empty else context
        mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=output, check_vma=False)
        return mapped(*(layout.pin(array, spec) for (array, _), spec in zip(inputs, specs, strict=True)))


def is_manual() -> bool:
    """Whether what is being traced sees one device's share of each array."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def active_target() -> Target:
    """Outside a job, as in a notebook, it is the weights' type on the devices that are there."""
    if (target := _active.get()) is not None:
        return target
    context = jax.sharding.get_abstract_mesh()
    layout = Layout.of(AbstractMesh((1,), ("device",)) if context.empty else context)
    planning = active_planning()
    platform = planning.platform if planning else typing.cast(Platform, jax.default_backend())
    capability = compute_capability_of(jax.local_devices()[0]) if platform == "gpu" else 0.0
    return Target(layout, platform, compute_capability=capability)


def compute_capability_of(device: jax.Device) -> float:
    """0 for a device that is no GPU."""
    return float(getattr(device, "compute_capability", 0))
