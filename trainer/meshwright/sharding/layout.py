"""The one table from logical axes to mesh axes."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Axes = tuple[str | None, ...]
"""A logical name for each dimension of an array."""

RULES = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}

_active: ContextVar["Layout | None"] = ContextVar("layout", default=None)


@dataclass(frozen=True)
class Layout:
    """How arrays with logical axes lie on a mesh.

    A mesh axis splits the first dimension that asks for it, and only one that it divides. So `embed` is
    split in a weight, and whole in an activation, where `batch` comes first.
    """

    mesh: Mesh
    rules: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=lambda: RULES)

    def mesh_axes(self, axis: str | None) -> tuple[str, ...]:
        """The mesh axes, larger than 1, that a logical axis asks for."""
        return tuple(name for name in self.rules.get(axis or "", ()) if self.mesh.shape.get(name, 1) > 1)

    def shards(self, axis: str) -> int:
        return math.prod(self.mesh.shape[name] for name in self.mesh_axes(axis))

    def spec(self, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
        used: set[str] = set()
        parts = []
        for axis, size in zip(axes, shape, strict=True):
            names = tuple(name for name in self.mesh_axes(axis) if name not in used)
            if size % math.prod(self.mesh.shape[name] for name in names):
                names = ()
            used.update(names)
            parts.append(names or None)
        return PartitionSpec(*parts)

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
        """With no arguments, a copy on every device."""
        return NamedSharding(self.mesh, self.spec(axes, shape))

    def gathered(self) -> "Layout":
        """The layout of weights while they are used: whole along the mesh axes that split the batch."""
        batch = self.rules["batch"]
        rules = {
            axis: tuple(name for name in names if name not in batch) for axis, names in self.rules.items()
        }
        return dataclasses.replace(self, rules=rules)

    def constrain(self, x: jax.Array, axes: Axes) -> jax.Array:
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(axes, x.shape))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the layout of whatever is traced inside."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


def active_layout() -> Layout | None:
    return _active.get()


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pins a value by its logical axes. With no active layout it does nothing."""
    layout = active_layout()
    return x if layout is None else layout.constrain(x, axes)
