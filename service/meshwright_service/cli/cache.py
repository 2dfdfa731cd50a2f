"""`meshwright cache`: what the caches hold, and clearing them. It reads their files, and needs no service."""

import collections
import datetime
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.compile_cache import folder as programs
from meshwright.data import eviction
from meshwright.data.cache_files import FORMAT
from meshwright.spec import InputError
from meshwright.spec.urls import check_location, is_url
from meshwright.storage import BucketPath, Location, StorageRoot, home, locate, reaching
from meshwright.storage.caches import CachedFile, Use, total_bytes
from meshwright.storage.default_paths import remembered_root
from meshwright_client.discovery import is_loopback
from meshwright_service.cli.terminal import say, say_json, say_table, tell

_COMPILED, _DATA = "compiled", "data"


@dataclass(frozen=True)
class _Report:
    name: str
    path: Location
    limit: float
    files: list[CachedFile]
    removed: list[CachedFile]


def cache(
    storage: str | None, data_cache: str | None, only: str | None, clear: bool, force: bool, json_output: bool
) -> None:
    if only not in (None, _COMPILED, _DATA):
        raise InputError(f"--only: expected {_COMPILED} or {_DATA}, got {only!r}.")
    if force and not clear:
        raise InputError("--force: it has no effect without --clear. Add that, or leave it out.")
    if data_cache is not None and (storage is not None or only == _COMPILED):
        raise InputError("--data-cache: it names one data cache. Leave out --storage and --only.")
    if data_cache is not None:
        places = [(_DATA, _given("--data-cache", data_cache))]
    else:
        places = _places(storage, only)
    reports = [_visit(name, path, clear, force) for name, path in places]
    if json_output:
        for report in reports:
            say_json(_as_json(report, clear))
    else:
        _say(reports, clear)


def _given(flag: str, text: str) -> Location:
    check_location(flag, text)
    if is_url(text):
        return locate(text)
    if not (text and (path := Path(text).expanduser().absolute()).is_dir()):
        raise InputError(
            f"{flag}: {text!r} is not a folder on this machine. Run this where the workers see it."
        )
    return locate(path)


def _places(storage: str | None, only: str | None) -> list[tuple[str, Location]]:
    if storage is not None:
        roots = [StorageRoot(str(_given("--storage", storage)))]
    else:
        roots = [root for root in (StorageRoot(home()), remembered_root()) if root]
        address = os.environ.get("MESHWRIGHT_ADDRESS", "").rpartition("/")[2]
        if address and not is_loopback(address):
            tell(
                f"These are this machine's caches. For those of the service at {address}, give its --storage."
            )
    places = []
    for root in roots:
        compiled = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(home() / root.compile_cache))
        if only != _DATA and compiled and "://" not in compiled:
            places.append((_COMPILED, locate(os.path.abspath(compiled))))
            if isinstance(root.path, BucketPath):
                tell("With a bucket, each node keeps its own compiled programs. These are this machine's.")
        if only != _COMPILED:
            places.append((_DATA, root.data_cache))
    return list(dict.fromkeys(places))


def _visit(name: str, path: Location, clear: bool, force: bool) -> _Report:
    with reaching(f"The {name} cache"):
        if name == _COMPILED:
            assert isinstance(path, Path)
            limit = programs.LIMIT.bytes_at(path)
            removed = programs.clear(path) if clear else []
            return _Report(name, path, limit, programs.survey(path), removed)
        limit = eviction.LIMIT.bytes_at(path)
        removed = eviction.clear(path / FORMAT, also_reserved=force) if clear else []
        return _Report(name, path, limit, eviction.survey(path / FORMAT), removed)


def _entries(files: Sequence[CachedFile]) -> list[CachedFile]:
    """Merges the files that share a label and a use. The most recently used come first."""
    groups = collections.defaultdict(list)
    for file in files:
        groups[file.label or "(source not recorded)", file.use].append(file)
    entries = [
        CachedFile(label, total_bytes(group), max(file.last_used for file in group), use)
        for (label, use), group in groups.items()
    ]
    return sorted(entries, key=lambda entry: -entry.last_used)


def _bytes_in(use: Use, files: Sequence[CachedFile]) -> int:
    return total_bytes(file for file in files if file.use is use)


def _as_json(report: _Report, was_cleared: bool) -> dict[str, Any]:
    entries = [
        {"name": each.name, "bytes": each.bytes, "last_used": _moment(each).isoformat(), "use": each.use}
        for each in _entries(report.files)
    ]
    return {
        "name": report.name,
        "path": str(report.path),
        "bytes": total_bytes(report.files),
        "limit_bytes": round(report.limit) if math.isfinite(report.limit) else None,
        "in_use_bytes": _bytes_in(Use.IN_USE, report.files),
        "reserved_bytes": _bytes_in(Use.RESERVED, report.files),
        "last_used": entries[0]["last_used"] if entries else None,
        "entries": entries,
        **({"removed_bytes": total_bytes(report.removed)} if was_cleared else {}),
    }


def _say(reports: Sequence[_Report], was_cleared: bool) -> None:
    if was_cleared:
        for report in reports:
            say(f"Removed {_size(total_bytes(report.removed))} from {report.path}.")
    say_table(
        ["CACHE", "SIZE", "LIMIT", "IN USE", "RESERVED", "LAST USED", "PATH"],
        (
            [
                report.name,
                _size(total_bytes(report.files)),
                _size(report.limit) if math.isfinite(report.limit) else "none",
                _size(_bytes_in(Use.IN_USE, report.files)),
                _size(_bytes_in(Use.RESERVED, report.files)),
                _when(_entries(report.files)[0]) if report.files else "",
                report.path,
            ]
            for report in reports
        ),
    )
    corpora = [entry for report in reports if report.name == _DATA for entry in _entries(report.files)]
    if corpora:
        say("")
        say_table(
            ["SIZE", "USE", "LAST USED", "DATA"],
            ([_size(each.bytes), each.use.replace("_", " "), _when(each), each.name] for each in corpora),
        )
    if was_cleared and _bytes_in(Use.RESERVED, corpora):
        tell("Jobs that have not finished may need what is reserved. --force removes that too.")


def _moment(file: CachedFile) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(file.last_used, datetime.UTC)


def _when(file: CachedFile) -> str:
    return f"{_moment(file).astimezone():%Y-%m-%d %H:%M}"


def _size(count: float) -> str:
    """In powers of 1,000, as the limits are."""
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
