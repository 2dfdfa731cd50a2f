"""This host's memory, within the limits of the process's cgroups."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from meshwright.hardware.local import read_system_file


class HostMemory(NamedTuple):
    total: int
    free: int
    """The bytes that this process could take now, without swapping or passing a limit."""


def host_memory(root: Path = Path("/")) -> HostMemory:
    counters = _counters(root / "proc/meminfo")
    total = 1024 * counters.get("MemTotal:", 0) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    bounds = [HostMemory(total, 1024 * counters.get("MemAvailable:", 0) or total), *_cgroups(root)]
    return HostMemory(min(bound.total for bound in bounds), min(bound.free for bound in bounds))


def _cgroups(root: Path) -> Iterator[HostMemory]:
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, limit_file, held = "", "memory.max", "anon"
        elif "memory" in controllers.split(","):
            mount, limit_file, held = "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / path for path in (own, *own.parents)):
            if (limit := read_system_file(folder / limit_file)).isdecimal():
                # Cached files count against the limit too, but the kernel gives those up.
                used = _counters(folder / "memory.stat").get(held, 0)
                yield HostMemory(int(limit), max(int(limit) - used, 0))


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in read_system_file(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
