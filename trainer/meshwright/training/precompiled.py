"""Finds a built-in model's programs by what they are made from, so that a restart need not even trace them.

A task is never treated so: its code may read anything while it is traced.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from meshwright.spec import JobSpec
from meshwright.training.compiler import FLAG_VARIABLES

_UNREAD = {"name", "priority", "checkpoint", "recovery"}
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")


class Shelf(Protocol):
    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, program: Callable[[], bytes]) -> None: ...


_shelf: Shelf | None = None
_wait_for_others: Callable[[], None] | None = None


def keep_programs_on(shelf: Shelf, wait_for_others: Callable[[], None] | None) -> None:
    """Each host calls `wait_for_others` when it has a program, which one may load while another compiles."""
    global _shelf, _wait_for_others
    _shelf, _wait_for_others = shelf, wait_for_others


def precompiled(
    name: str, spec: JobSpec, mesh: Mesh, build: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """What `build()` gives. That must follow from `name`, the spec and the mesh alone."""
    program = _find(name, spec, mesh, build)
    if _wait_for_others and mesh.is_multi_process:
        _wait_for_others()
    return program


def _find(
    name: str, spec: JobSpec, mesh: Mesh, build: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    if _shelf is None or spec.model is None or spec.code or spec.environment.pip:
        return build()
    key, devices = f"{name}-{_digest(spec, mesh)}", list(mesh.devices.flat)

    def load(stored: bytes) -> jax.stages.Compiled:
        program, inputs, outputs = pickle.loads(stored)
        return serialize_executable.deserialize_and_load(program, inputs, outputs, devices[0].client, devices)

    if stored := _shelf.read(key):
        return load(stored)
    built = build()
    try:
        made = pickle.dumps(serialize_executable.serialize(built))
        # Hosts that found it and hosts that did not must run the same thing, to the letter.
        loaded = load(made)
    except (ValueError, NotImplementedError, pickle.PicklingError, jax.errors.JaxRuntimeError):
        return built
    _shelf.write(key, lambda: made)
    return loaded


def _digest(spec: JobSpec, mesh: Mesh) -> str:
    made_from = (
        spec.model_dump_json(exclude=_UNREAD),
        dict(mesh.shape),
        [(device.id, device.process_index, device.device_kind) for device in mesh.devices.flat],
        jax.process_index(),
        mesh.devices.flat[0].client.platform_version,
        sorted((name, str(value)) for name, value in jax.config.values.items()),
        [os.environ.get(name) for name in FLAG_VARIABLES],
        [sys.version, *(__import__(name).__version__ for name in _LIBRARIES)],
        OWN_SOURCE,
    )
    return hashlib.sha256(repr(made_from).encode()).hexdigest()


def _hash_own_source() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


# At import, so that it is of the code that runs, and not of an upgrade that came since.
OWN_SOURCE = _hash_own_source()
