"""Looks up a built-in model's programs by the job that they come from, so that a restart traces nothing.

A job with the user's code or packages is always traced, since those may read anything while it is.
In both cases a program's first run is its trial. If that fails, its entries in the cache are dropped.
"""

import hashlib
import itertools
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import jax
from jax._src import distributed
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from meshwright.compile_cache.folder import CompileCache
from meshwright.compile_cache.toolchain import FLAG_VARIABLES
from meshwright.spec import ResolvedJob
from meshwright.spec.optimizer import NUMBER_KEYS

_UNREAD: dict[str, Any] = {
    **dict.fromkeys(("name", "priority", "tags", "time_limit_hours", "checkpoint", "recovery"), True),
    **dict.fromkeys(("tracking", "notify"), True),
    # These are inputs of the programs.
    "optimizer": set(NUMBER_KEYS),
    "training": {"seed"},
}
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")
_DAY_MILLISECONDS = 86_400_000
_waits = itertools.count()

_SOURCE_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
# The source is hashed at import, so that the digest is of the code that runs, and not of a later upgrade.
OWN_SOURCE = hashlib.sha256(b"".join(file.read_bytes() for file in _SOURCE_FILES)).hexdigest()


def precompiled(
    name: str, job: ResolvedJob, mesh: Mesh, build: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """Returns `build()`, or its cached result.

    That must depend only on `name`, the mesh and the job, and not on the job's seed or `NUMBER_KEYS`.
    """
    if (cache := CompileCache.current) is None:
        return build()
    platform, client = mesh.devices.flat[0].platform, distributed.global_state.client
    must_vote = platform == "gpu" and client  # GPU hosts agree in `by_hlo` on whether to compile.
    with cache.collecting() as names:
        if must_vote or job.runs_user_code or job.code or job.environment.pip:
            program = build()
        else:
            program = _find(cache, f"{name}-{_digest(job, mesh)}", names, mesh, build)
    cache.passed(names)  # They have loaded. An evaluation's first run may be hours away.
    if platform == "cpu" and client and mesh.is_multi_process:
        # In a first collective, Gloo gives the other hosts 30 seconds to turn up. Compiling can take longer.
        client.wait_at_barrier(f"meshwright/ready/{next(_waits)}", _DAY_MILLISECONDS)
    return cast(jax.stages.Compiled, _Tried(program, cache, names))


class _Tried:
    """A compiled program. While any entry is on trial, a call waits for its result, and so ends the trial.

    Devices run programs in order, so that also passes the small ones that ran before, such as checksums.
    """

    def __init__(self, program: jax.stages.Compiled, cache: CompileCache, names: list[str]) -> None:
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
    cache: CompileCache, key: str, names: list[str], mesh: Mesh, build: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """`names` collects the entries that hold the program: this one, and those that `build` uses."""
    devices = list(mesh.devices.flat)

    def load(stored: bytes) -> jax.stages.Compiled:
        program, inputs, outputs = pickle.loads(stored)
        return serialize_executable.deserialize_and_load(program, inputs, outputs, devices[0].client, devices)

    if stored := cache.read(key):
        try:
            # The entries that it was built from hold the same code, so they go on trial with it.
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
        # Hosts that found it and hosts that did not must run identical programs.
        loaded = load(made)
    except (ValueError, NotImplementedError, pickle.PicklingError, jax.errors.JaxRuntimeError):
        return built
    entry = pickle.dumps((names, made))
    cache.write(key, lambda: entry)
    return loaded


def _digest(job: ResolvedJob, mesh: Mesh) -> str:
    made_from = (
        job.model_dump_json(exclude=_UNREAD),
        job.optimizer.is_stateless,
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
