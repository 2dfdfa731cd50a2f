"""What a contestant leaves of its compiled step. It needs nothing but JAX."""

import json
import time
from pathlib import Path
from typing import Any

import jax


def write_result(path: str, compiled: Any, began: float) -> None:
    seconds, memory = time.perf_counter() - began, compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    is_tpu = next(iter(jax.tree.leaves(compiled.output_shardings)[0].device_set)).platform == "tpu"
    result = {
        "seconds": seconds,
        # A GPU takes all its temporary arrays as one allocation, with the gaps between them.
        "peak_bytes": memory.peak_memory_in_bytes if is_tpu else held + memory.temp_size_in_bytes,
        "state_bytes": memory.argument_size_in_bytes,
        "version": f"jax {jax.__version__}",
        "text": compiled.as_text(),
    }
    Path(path).write_text(json.dumps(result))
