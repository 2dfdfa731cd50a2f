"""How a CPU worker's memory comes from the system, and goes back.

XLA allocates all of a step's temporary arrays anew each time, as one block. On glibc's heap, small blocks
split the hole that it leaves, so the process grows until it holds several steps' blocks. Mapping the block
afresh avoids that, but the system then has to zero it for every step.
"""

import ctypes
import os
import platform

from meshwright.hardware.memory import host_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_LARGEST_KEPT_BYTES = 2**25
# With this many FLOPs for each of its bytes, mapping the block takes about 3% of a step.
_LIGHT_FLOPS_A_BYTE = 512
_BLOCKS_ON_HEAP, _SHARE_OF_FREE_MEMORY = 5, 0.25

_is_managed = False


def keep_freed_memory() -> None:
    """Keeps small blocks for the next step, and maps large ones.

    Call it before any thread starts. The user's settings win.
    """
    global _is_managed
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    settings = {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: _LARGEST_KEPT_BYTES, _M_TRIM_THRESHOLD: -1}
    for setting, value in settings.items():
        ctypes.CDLL(None).mallopt(setting, value)
    _is_managed = True


def keep_blocks_if_light(step_flops: float, temporary_bytes: int) -> None:
    """After `keep_freed_memory`, keeps large blocks too if mapping slows a step and memory is plentiful."""
    if (
        _is_managed
        and temporary_bytes > _LARGEST_KEPT_BYTES
        and step_flops < _LIGHT_FLOPS_A_BYTE * temporary_bytes
        and _BLOCKS_ON_HEAP * temporary_bytes < _SHARE_OF_FREE_MEMORY * host_memory().free
    ):
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


def return_freed_memory() -> None:
    """Gives freed memory back to the system, for use after a one-off peak such as a profile."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
