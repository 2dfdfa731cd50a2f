"""What the caches share: their limits, and the choice of what to evict."""

import contextlib
import math
import os
import shutil
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from meshwright.spec import InputError
from meshwright.storage.buckets import BucketPath

GB = 10**9


class Use(StrEnum):
    IN_USE = "in_use"
    RESERVED = "reserved"
    """For a job that has not finished, though no process reads it now."""
    UNUSED = "unused"


@dataclass(frozen=True)
class CachedFile:
    name: str
    """Its path in the cache."""
    bytes: int
    last_used: float
    use: Use = Use.UNUSED
    label: str = ""
    """What it is part of, such as a program or a corpus."""


@dataclass(frozen=True)
class Limit:
    """A cache's size: `variable`, or else `default_gb`, but at most `disk_share` of a folder's disk."""

    variable: str
    default_gb: int
    disk_share: float

    def bytes_at(self, place: Path | BucketPath) -> float:
        if text := os.environ.get(self.variable, "").strip():
            with contextlib.suppress(ValueError):
                if (size := float(text)) >= 0:
                    return size * GB
            raise InputError(
                f"{self.variable}: expected gigabytes, such as {self.default_gb} or 0.5, or inf for no "
                f"limit, got {text[:80]!r}."
            )
        disk = 0
        if isinstance(place, Path):
            with contextlib.suppress(OSError):
                disk = shutil.disk_usage(next(filter(os.path.exists, (place, *place.parents)), ".")).total
        # A mounted bucket may say that its size is 0.
        return min(self.default_gb * GB, self.disk_share * disk or math.inf)


def least_recently_used(files: Sequence[CachedFile], limit: float) -> list[CachedFile]:
    """The oldest unused files to evict so that the rest fit in `limit` bytes, or as near as they can."""
    excess, chosen = total_bytes(files) - limit, []
    for file in sorted(files, key=lambda file: (file.last_used, file.name)):
        if excess <= 0:
            break
        if file.use is Use.UNUSED:
            chosen.append(file)
            excess -= file.bytes
    return chosen


def total_bytes(files: Iterable[CachedFile]) -> int:
    return sum(file.bytes for file in files)


def list_files(folder: Path | BucketPath) -> list[CachedFile]:
    """The plain files directly in `folder`, each with the time at which it was last modified."""
    if isinstance(folder, BucketPath):
        found = (each for each in folder.objects() if each.path.parent == folder)
        return [CachedFile(each.path.name, each.size, each.modified) for each in found]
    files = []
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):  # Another process has just renamed or removed it.
                if stat.S_ISREG((status := os.lstat(folder / name)).st_mode):
                    files.append(CachedFile(name, status.st_size, status.st_mtime))
    return files
