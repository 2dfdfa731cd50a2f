"""What a contestant leaves of its compiled step. It needs nothing but JAX."""

import importlib.metadata
import json
import time
from pathlib import Path
from typing import Any


def write_result(path: str, compiled: Any, began: float) -> None:
    seconds, memory = time.perf_counter() - began, compiled.memory_analysis()
    result = {
        "seconds": seconds,
        "peak_bytes": memory.peak_memory_in_bytes,
        "state_bytes": memory.argument_size_in_bytes,
        "version": ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "libtpu")),
        "text": compiled.as_text(),
    }
    Path(path).write_text(json.dumps(result))
