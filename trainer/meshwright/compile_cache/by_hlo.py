"""Looks up every program that JAX compiles by its HLO, in place of JAX's own persistent cache.

JAX's is written by process 0 alone, never repairs a torn entry, and cannot serve several CPU hosts. They
deadlock in their first collective unless their programs are identical, and a loaded program differs from one
that was just compiled. So here a CPU host runs a loaded program even when it had to compile it.

JAX has no public hook, so this replaces the private function through which it compiles.
"""

import collections
import contextlib
import functools
import re
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import jax
from jax._src import compiler, distributed
from jax.experimental import serialize_executable

from meshwright.compile_cache.folder import CompileCache
from meshwright.compile_cache.toolchain import toolchain_tag
from meshwright.events.progress import Stage, position
from meshwright.hardware import Platform

_SCRIPT_TRIAL_SECONDS = 60
_VOTE_MILLISECONDS = 300_000


@contextlib.contextmanager
def dropping_failed_programs() -> Iterator[None]:
    """Wraps a worker's job. If XLA fails it, or the process dies, the programs on trial are dropped."""
    if (cache := CompileCache.current) is None:
        yield
        return
    cache.open_journal()
    ended, may_be_a_program = threading.Event(), False
    threading.Thread(target=_pass_in_scripts, args=[cache, ended], daemon=True).start()
    try:
        yield
    except Exception as error:
        may_be_a_program = _began_in_xla(error)
        raise
    finally:
        ended.set()
        if not may_be_a_program:
            cache.passed(cache.on_trial())
        cache.close_journal()


def is_xla_error(error: BaseException, statuses: str = "[A-Z_]+") -> bool:
    """JAX's fast path raises XLA's errors as a plain ValueError that begins with their status."""
    has_status = type(error) is ValueError and re.match(f"({statuses}): ", str(error)) is not None
    return has_status or isinstance(error, jax.errors.JaxRuntimeError)


def _began_in_xla(error: BaseException | None) -> bool:
    return error is not None and (is_xla_error(error) or _began_in_xla(error.__context__))


def _pass_in_scripts(cache: CompileCache, ended: threading.Event) -> None:
    """A script has no step whose end shows that its programs ran, so they pass if it stays alive."""
    names = cache.on_trial()
    while not ended.wait(_SCRIPT_TRIAL_SECONDS):
        if position()[0] is Stage.SCRIPT:
            cache.passed(names)
        names = cache.on_trial()


def cache_on_every_rank(platform: Platform) -> None:
    """Call it after joining the group, and before anything is compiled."""
    folder, config = jax.config.jax_compilation_cache_dir, jax.config.values
    is_cpu_group = platform == "cpu" and jax.distributed.is_initialized()
    if is_cpu_group:
        # The same program must not differ by where its source lies, or by who called it.
        jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
        jax.config.update("jax_traceback_in_locations_limit", 0)
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    if folder and "://" not in folder and config["jax_enable_compilation_cache"]:
        if platform == "cpu" or not config["jax_enable_pgle"]:
            cache = CompileCache(Path(folder).absolute(), functools.partial(toolchain_tag, platform))
            CompileCache.current = cache
            compiler.compile_or_get_cached = _Compiler(cache)  # type: ignore[assignment]
            serialize_executable._JaxPjrtPickler = _Pickler  # type: ignore[misc]
    elif is_cpu_group:
        jax.config.update("jax_enable_compilation_cache", False)


class _Pickler(serialize_executable._JaxPjrtPickler):
    """A loaded CPU program that is serialized again loses its kernels, so this gives its original."""

    # An executable takes no weak reference. One that is to be serialized has only just been loaded.
    latest: ClassVar[collections.deque[tuple[Any, bytes]]] = collections.deque(maxlen=8)

    def persistent_id(self, obj: Any) -> Any:
        original = next((program for loaded, program in tuple(self.latest) if loaded is obj), None)
        return super().persistent_id(obj) if original is None else ("exec", original)


class _Compiler:
    def __init__(self, cache: CompileCache) -> None:
        self._cache = cache
        self._votes = collections.Counter[str]()

    def __call__(
        self, backend: Any, module: Any, devices: Any, options: Any, callbacks: Any, placed_on: Any, *_: Any
    ) -> Any:
        build = functools.partial(
            compiler.backend_compile_and_load, backend, module, placed_on, options, callbacks
        )
        # A callback is known by its address in this process.
        key = None if callbacks else compiler._get_cache_key(options, backend, module, devices)
        if key is None:
            return build()
        name, digest = key.rsplit("-", 1)
        name, is_cpu = re.sub(r"\W", "_", name)[:80], backend.platform == "cpu"
        key = f"{name}-{digest}"
        processes = sorted({device.process_index for device in devices.flat})

        def load(program: bytes | None) -> Any:
            if program is None:
                return None
            try:
                executable = backend.deserialize_executable(program, placed_on, options)
            except Exception as error:  # Which kind depends on where XLA gives up.
                self._cache.drop([self._cache.name_of(key)], error)
                return None
            _Pickler.latest.append((executable, program))
            return executable

        loaded = load(self._cache.read(key))
        if backend.platform == "gpu" and len(processes) > 1 and not self._all_have(name, processes, loaded):
            loaded = None
        if loaded:
            return loaded
        built = build()
        serialized = functools.cache(built.serialize)
        try:
            self._cache.write(key, serialized)
            return (is_cpu and len(processes) > 1 and load(serialized())) or built
        except jax.errors.JaxRuntimeError:  # Some programs cannot be serialized, on any host.
            return built

    def _all_have(self, name: str, processes: list[int], own: object) -> bool:
        """GPU hosts share out the autotuning, so if one of them lacks the program, all must compile it."""
        client, topic = distributed.global_state.client, f"{name}/{zlib.crc32(str(processes).encode())}"
        assert client is not None
        self._votes[topic] += 1
        ballot = f"meshwright/compiled/{topic}/{self._votes[topic]}"
        if not own:
            client.key_value_set(f"{ballot}/missing/{jax.process_index()}", "")
        try:
            client.wait_at_barrier(ballot, _VOTE_MILLISECONDS, processes)
        except jax.errors.JaxRuntimeError:
            return False
        return not client.key_value_dir_get(f"{ballot}/missing")
