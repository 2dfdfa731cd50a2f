"""This machine's processors and memory, measured once in a process.

Speeds are rounded to a power of two, so that noise seldom changes a plan.
"""

import functools
import math
import os
import time
from collections.abc import Callable

from meshwright.hardware.memory import host_memory

RUNTIME_BYTES = 700 * 2**20
"""What a worker holds beside its arrays: Python, the libraries, the compiler and the compiled programs."""

_SECONDS_FOR_EACH = 0.04
# So small that BLAS stays on one thread. Its threads are many times slower on a busy machine.
_MATRICES = (16, 64, 64)
_COPIED_BYTES = 32 * 2**20


@functools.cache
def cpu_flops() -> float:
    """One core's FLOP/s in f32 matrix products, times the number of cores."""
    import numpy as np

    left, right, out = np.ones((3, *_MATRICES), np.float32)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _rate(cores * 2 * left.size * _MATRICES[-1], lambda: np.matmul(left, right, out=out))


@functools.cache
def cpu_bandwidth() -> float:
    """The bytes that a copy reads and writes in a second."""
    import numpy as np

    source = np.ones(_COPIED_BYTES, np.uint8)
    out = np.empty_like(source)
    return _rate(2 * _COPIED_BYTES, lambda: np.copyto(out, source))


@functools.cache
def cpu_memory() -> int:
    """The bytes that this process could take without swapping or passing a cgroup's limit."""
    return host_memory().free


def _rate(work: int, run: Callable[[], object]) -> float:
    run()  # The first call maps pages and starts threads.
    best, end = math.inf, time.perf_counter() + _SECONDS_FOR_EACH
    while (start := time.perf_counter()) < end or best == math.inf:
        run()
        best = min(best, time.perf_counter() - start)
    return 2.0 ** round(math.log2(work / best))
