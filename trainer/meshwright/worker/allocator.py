"""Keeps a CPU worker's freed memory for its next step."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """XLA allocates a step's temporary arrays anew each time, and glibc would map and zero them anew too.

    Call it before any thread starts, since only the first arena can grow so far. The user's settings win.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    for setting, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        ctypes.CDLL(None).mallopt(setting, value)


def return_freed_memory() -> None:
    """Gives freed memory back to the system, for use after a one-off peak such as a profile."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
