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
from meshwright.sharding import Layout, Weight
from meshwright.sharding.layout import names_in

Result = typing.TypeVar("Result")

ONE_DEVICE = Layout.of(AbstractMesh((1,), ("device",)))

# JAX's caches know this context, so a jitted helper that was traced for a plan is traced again for a run.
_planning = jax.make_user_context()
_active: ContextVar["Target | None"] = ContextVar("target", default=None)


@dataclass(frozen=True)
class Target:
    """Operations read this, and never `jax.devices()`, so a step compiles for chips that are not here."""

    layout: Layout
    platform: Platform
    dtype: DTypeLike | None = None
    """The type to compute in. With None, each product has the wider of its operands' types."""
    remat: str = "none"
    rounds_operands: bool = False
    """Whether products round their operands to bf16, while results stay in `dtype`. Tasks use it."""
    exact: bool = False
    """Whether f32 products are exact. By default, TPUs multiply f32 as bf16, and GPUs as TF32."""
    uses_fp8: bool = False
    """Whether the blocks' projections multiply in FP8."""
    token_axes: tuple[str, ...] = ()
    """The mesh axes that split every activation along the sequence."""
    sequence_axes: tuple[str, ...] = ()
    """The mesh axes that split a built-in model's residual stream further along the sequence."""
    vocabulary_axes: tuple[str, ...] = ()
    """Mesh axes that split the batch elsewhere, but split the vocabulary in a built-in model's loss."""
    sums_in_f32: bool = False
    """Whether the devices add up their weights' gradients in f32, and not in `dtype`."""
    stacks_in_bf16: bool = False
    """Whether the layers' gradients stay in bf16 until the optimizer reads them."""
    compute_capability: float = 0.0
    """The GPU's generation, such as 9.0 for Hopper. It is 0 on other chips."""
    tuning: Tuning = field(default_factory=Tuning)
    """The settings for a TPU's kernels. Whoever sets them must compile with their `compiler_options`."""
    refused: frozenset[tuple[str, int]] = frozenset()
    """The name of each implementation that failed to compile on the chip, and the width at which it did."""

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

    def token_axes_for(self, length: int) -> tuple[str, ...]:
        """The `token_axes`, unless they do not divide a row. A task's own arrays may have any length."""
        return self.token_axes if is_manual() or length % self.layout.size(self.token_axes) == 0 else ()

    def tokens_spec(self, length: int, *more: tuple[str, ...]) -> PartitionSpec:
        """How `[batch, sequence, ...]` is split. `more` has the mesh axes of the further dimensions."""
        parts = self.layout.mesh_axes("batch"), self.token_axes_for(length), *more
        return PartitionSpec(*(part or None for part in parts))

    def on_each_device(
        self,
        function: Callable[..., Result],
        inputs: Sequence[tuple[jax.Array, PartitionSpec]],
        output: PartitionSpec,
    ) -> Result:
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


@dataclass(frozen=True)
class Planning:
    platform: Platform
    will_run: bool
    """False if the trace is only costed. A kernel may then be any function with the right shapes."""


def planning(platform: Platform, will_run: bool) -> contextlib.AbstractContextManager[None]:
    """Kernels that are traced inside appear as `Pass`es, for the planner to split."""
    return _planning(Planning(platform, will_run))


def active_planning() -> Planning | None:
    return _planning.value


def is_manual() -> bool:
    """Whether what is being traced sees one device's share of each array."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def active_target() -> Target:
    """Outside a job, as in a notebook, it describes the local devices and computes in each weight's type."""
    if (target := _active.get()) is not None:
        return target
    context = jax.sharding.get_abstract_mesh()
    layout = ONE_DEVICE if context.empty else Layout.of(context)
    planning = active_planning()
    platform = planning.platform if planning else typing.cast(Platform, jax.default_backend())
    capability = compute_capability_of(jax.local_devices()[0]) if platform == "gpu" else 0.0
    token_axes = layout.token_axes if not context.empty and context.are_all_axes_auto else ()
    return Target(layout, platform, token_axes=token_axes, compute_capability=capability)


def compute_capability_of(device: jax.Device) -> float:
    """Returns 0 for a device that is not a GPU."""
    return float(getattr(device, "compute_capability", 0))
