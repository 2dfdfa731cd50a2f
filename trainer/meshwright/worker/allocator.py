"""How a CPU worker's memory comes from the system, and goes back."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_KEPT_BYTES = 2**25


def keep_freed_memory() -> None:
    """Keeps small blocks for the next step, which allocates all its temporary arrays anew as one block.

    A large block is mapped afresh each time. On the heap, small ones would split the hole that it leaves, and
    the process would grow to hold several steps' blocks. Call it before any thread starts. The user's
    settings win.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    settings = {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: _LARGEST_KEPT_BYTES, _M_TRIM_THRESHOLD: -1}
    for setting, value in settings.items():
        ctypes.CDLL(None).mallopt(setting, value)


def return_freed_memory() -> None:
    """Gives freed memory back to the system, for use after a one-off peak such as a profile."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
