"""A JAX profile of this worker while it goes on with its work."""

import sys
import time
from pathlib import Path

from meshwright.events.progress import Stage, position
from meshwright.launch.profiles import OUTCOME
from meshwright.storage.files import write_whole

_TOO_EARLY = (Stage.STARTING, Stage.PREPARING, Stage.JOINING)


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
        time.sleep(seconds)
    finally:
        jax.profiler.stop_trace()
    return ""
