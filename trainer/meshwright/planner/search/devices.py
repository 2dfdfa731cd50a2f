"""The devices that a function is planned for."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh

from meshwright.hardware import Chip, Machine, Platform, chip_of_device_kind, find_chip
from meshwright.planner.cost.layout_space import Choice
from meshwright.sharding.mesh import as_auto, count_slices, device_grid
from meshwright.sharding.trees import is_tracing

_AXIS_NAMES = ("x", "y")


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices are looked up on first use, so that a decorator opens no backend at import."""

    mesh: Any
    given: Sequence[Any] | None
    given_chip: Chip | None
    given_limit: int | None

    @classmethod
    def of(cls, mesh: Any, devices: Any, hardware: Any, limit: int | None) -> "Devices":
        """Checks the arguments of `parallelize`."""
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(f"mesh: expected a jax.sharding.Mesh, got {type(mesh).__name__}.")
        if devices is not None and mesh is not None:
            raise ValueError("devices: give either these or a mesh, which has its own.")
        if devices is not None and not _are_devices(devices):
            raise ValueError("devices: expected a list of different JAX devices, such as jax.devices()[:4].")
        if not isinstance(hardware, str | os.PathLike | None):
            raise TypeError(f"hardware: expected a chip's name or file, got {type(hardware).__name__}.")
        try:
            return cls(mesh, devices, None if hardware is None else find_chip(hardware), limit)
        except ValueError as error:
            raise ValueError(f"hardware: {error}") from None

    def within(self, mesh: Mesh | AbstractMesh | None) -> "Devices":
        """Adopts the mesh that the caller's code already uses, unless a mesh was given.

        Under `jit`, the caller's mesh is abstract and has no devices.
        """
        if mesh is None or self.mesh is not None:
            return self
        return dataclasses.replace(self, mesh=mesh, given=None)

    @functools.cached_property
    def all(self) -> list[Any]:
        if self.mesh is not None:
            is_concrete = isinstance(self.mesh, Mesh)
            return list(self.mesh.devices.flat) if is_concrete else jax.devices()[: self.mesh.size]
        return jax.devices() if self.given is None else list(self.given)

    @property
    def _processes(self) -> int:
        return len({device.process_index for device in self.all})

    @property
    def platform(self) -> Platform:
        return cast(Platform, self.all[0].platform)

    @functools.cached_property
    def machine(self) -> Machine:
        devices, kind = self.all, self.all[0].device_kind
        if (chip := self.given_chip or chip_of_device_kind(self.platform, kind)) is None:
            raise ValueError(
                f"hardware: {kind} is not in the table. Name a chip that is like it, or a chip file."
            )
        if chip.platform != self.platform:
            return Machine.of(chip, len(devices))
        slices, topology = count_slices(devices), None
        if chip.platform == "tpu":
            sides = [len({device.coords[side] for device in devices}) for side in range(chip.topology_rank)]
            is_whole = np.prod(sides) * chip.devices_per_chip * slices == len(devices)
            topology = "x".join(map(str, sides)) if is_whole else None
        return Machine.of(chip, len(devices), len(devices) // self._processes, topology, slices)

    @functools.cached_property
    def limit(self) -> int | None:
        if self.given_limit is not None:
            return self.given_limit
        if self.given_chip is None and self.platform == "gpu":
            own = next(device for device in self.all if device.process_index == jax.process_index())
            if pool := (own.memory_stats() or {}).get("bytes_limit"):
                return pool
        return self.machine.memory_limit

    def only_one(self) -> "Devices":
        own = next(device for device in self.all if device.process_index == jax.process_index())
        return dataclasses.replace(self, mesh=None, given=[own])

    def shapes(self) -> list[tuple[int, ...]]:
        if self.mesh is not None:
            return [self.mesh.axis_sizes]
        count, slices = len(self.all), count_slices(self.all)
        pairs = [(size, count // size) for size in range(2, count) if count % size == 0]
        return [shape for shape in [(count,), *pairs] if shape[0] % slices == 0]

    def make_mesh(self, shape: tuple[int, ...], is_split: bool) -> Mesh:
        """With nothing split, one device does the work, unless other processes need the result too."""
        if self.mesh is not None:
            return as_auto(self.mesh)
        if not is_split and self._processes == 1:
            return Mesh(np.array(self.all[:1]), _AXIS_NAMES[:1])
        return as_auto(Mesh(device_grid(shape, self.all, count_slices(self.all)), _AXIS_NAMES[: len(shape)]))

    def from_lead(self, choice: Choice) -> Choice:
        """Broadcasts process 0's choice. Hosts may plan differently, as CPU rates and free memory vary."""
        if jax.process_count() == 1 or self._processes < jax.process_count():
            return choice
        rank = len(choice.shape) if self.mesh else len(_AXIS_NAMES)
        table = np.zeros((rank, 1 + choice.space.nodes), np.int32)
        table[: len(choice.shape)] = np.hstack([choice.sizes, choice.slots])
        with jax.core.eval_context():
            table = np.asarray(multihost_utils.broadcast_one_to_all(table), np.int64)
        table = table[table[:, 0] > 0]
        return Choice(choice.space, tuple(table[:, 0].tolist()), table[:, 1:])


def callers_mesh(arrays: Sequence[Any]) -> Mesh | AbstractMesh | None:
    """The mesh of `jax.set_mesh`, or else the explicit mesh in a tracer's type."""
    if not (context := jax.sharding.get_abstract_mesh()).empty:
        return context if is_tracing() else jax.sharding.get_mesh()
    meshes = (jax.typeof(array).sharding.mesh for array in arrays if isinstance(array, jax.core.Tracer))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _are_devices(devices: Any) -> bool:
    listed = list(devices) if isinstance(devices, Sequence | np.ndarray) else []
    return all(isinstance(device, jax.Device) for device in listed) and 0 < len(listed) == len(set(listed))
