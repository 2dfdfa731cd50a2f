"""Finds a built-in model's programs by what they are made from, so that a restart need not even trace them.

A task is never treated so: its code may read anything while it is traced.
Either way, a program's first run is its trial: if that fails, its entries in the cache are dropped.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, cast

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from meshwright.ops.tpu import FLAG_VARIABLES
from meshwright.spec import JobSpec

_UNREAD = {"name", "priority", "checkpoint", "recovery"}
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")


class ProgramCache(Protocol):
    """An entry is on trial from when it is read or written. It is dropped if the worker dies meanwhile."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, program: Callable[[], bytes]) -> None: ...

    def drop(self, names: Collection[str], error: Exception) -> None: ...

    def on_trial(self) -> set[str]: ...

    def trying(self, names: Collection[str]) -> None: ...

    def passed(self, names: Collection[str]) -> None: ...

    def collecting(self) -> AbstractContextManager[list[str]]: ...


_shelf: ProgramCache | None = None
_wait_for_others: Callable[[], None] | None = None
_always_trace = False


def keep_programs_on(
    cache: ProgramCache, wait_for_others: Callable[[], None] | None, always_trace: bool = False
) -> None:
    """Each host calls `wait_for_others` when it has a program, which one may load while another compiles."""
    global _shelf, _wait_for_others, _always_trace
    _shelf, _wait_for_others, _always_trace = cache, wait_for_others, always_trace


def precompiled(
    name: str, spec: JobSpec, mesh: Mesh, build: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """What `build()` gives. That must follow from `name`, the spec and the mesh alone."""
    if (cache := _shelf) is None:
        return build()
    with cache.collecting() as names:
        if _always_trace or spec.model is None or spec.code or spec.environment.pip:
            program = build()
        else:
            program = _find(cache, f"{name}-{_digest(spec, mesh)}", names, mesh, build)
    cache.passed(names)  # They have loaded. An evaluation's first run may be hours away.
    if _wait_for_others and mesh.is_multi_process:
        _wait_for_others()
    return cast(jax.stages.Compiled, _Tried(program, cache, names))


class _Tried:
    """A compiled program. While any entry is on trial, a call waits for its result, and so ends the trial.

    Devices run programs in order, so that also passes the small ones that ran before, such as checksums.
    """

    def __init__(self, program: jax.stages.Compiled, cache: ProgramCache, names: list[str]) -> None:
        self._program, self._cache, self._untried = program, cache, names

    def __call__(self, *arguments: Any) -> Any:
        untried, self._untried = self._untried, []
        if untried:
            self._cache.trying(untried)
        if not (names := self._cache.on_trial()):
            return self._program(*arguments)
        try:
            result = jax.block_until_ready(self._program(*arguments))
        except Exception as error:
            # Its arguments may be donated, and other hosts in a collective. So the next attempt compiles it.
            self._cache.drop(untried, error)
            raise
        self._cache.passed(names)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)


def _find(
    cache: ProgramCache, key: str, names: list[str], mesh: Mesh, build: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """`names` collects the entries that hold the program: this one, and those that `build` uses."""
    devices = list(mesh.devices.flat)

    def load(stored: bytes) -> jax.stages.Compiled:
        program, inputs, outputs = pickle.loads(stored)
        return serialize_executable.deserialize_and_load(program, inputs, outputs, devices[0].client, devices)

    if stored := cache.read(key):
        try:
            # Those hold the same code, so a build that found them would only load the failure again.
            built_from, stored = pickle.loads(stored)
            names += built_from
            cache.trying(built_from)
            return load(stored)
        except Exception as error:  # Unpickling can raise any kind.
            cache.drop(names, error)
            cache.passed(names)
            names.clear()
    built = build()
    try:
        made = pickle.dumps(serialize_executable.serialize(built))
        # Hosts that found it and hosts that did not must run the same thing, to the letter.
        loaded = load(made)
    except (ValueError, NotImplementedError, pickle.PicklingError, jax.errors.JaxRuntimeError):
        return built
    entry = pickle.dumps((names, made))
    cache.write(key, lambda: entry)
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
