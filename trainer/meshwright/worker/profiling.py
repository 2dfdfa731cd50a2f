"""A JAX profile of this worker while it goes on with its work."""

import sys
import time
from pathlib import Path

import psutil

from meshwright.events.progress import Stage, position
from meshwright.hardware.allocator import return_freed_memory
from meshwright.hardware.cpu import cpu_memory
from meshwright.launch.profiles import NOTE, OUTCOME
from meshwright.storage.files import write_whole

_TOO_EARLY = (Stage.STARTING, Stage.PREPARING, Stage.JOINING)
# Writing a trace takes several times the memory that recording it did.
_MOST_GROWTH_BYTES = 2**27
_TICK_SECONDS = 0.05


def profile(folder: str, seconds: float) -> None:
    """Never raises: a failed profile must not harm the job."""
    try:
        problem = _trace(folder, seconds)
    except Exception as error:
        problem = f"JAX's profiler failed: {' '.join(str(error).split())[:300]}"
    try:
        write_whole(Path(folder, OUTCOME), problem)
    except OSError as error:
        print(f"A profile was lost: {error}", file=sys.stderr)


def _trace(folder: str, seconds: float) -> str:
    if position()[0] in _TOO_EARLY:  # Tracing opens the devices, which must wait for the group.
        return "The worker has no devices yet."
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It slows every call, and would hide how the job really runs.
    jax.profiler.start_trace(folder, profiler_options=options)
    try:
        recorded = _wait(seconds)
    finally:
        jax.profiler.stop_trace()
        return_freed_memory()
    if recorded < seconds:
        note = f"It was cut short after {recorded:.1f} seconds, to spare the worker's memory."
        Path(folder, NOTE).write_text(note)
    return ""


def _wait(seconds: float) -> float:
    process, began = psutil.Process(), time.monotonic()
    limit = process.memory_info().rss + min(_MOST_GROWTH_BYTES, cpu_memory() // 16)
    while (passed := time.monotonic() - began) < seconds and process.memory_info().rss <= limit:
        time.sleep(min(_TICK_SECONDS, seconds - passed))
    return passed
