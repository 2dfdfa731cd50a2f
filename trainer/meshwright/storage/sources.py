"""Expands the paths, folders, globs and URLs in a job to lists of files."""

import collections
import errno
import fnmatch
import glob
import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from meshwright.spec import InputError, JobSpec
from meshwright.spec.urls import is_url
from meshwright.storage.buckets import BucketPath, StoredObject
from meshwright.storage.errors import reading_input
from meshwright.storage.selection import select


def find_files(key: str, source: str, split: str | None = None) -> tuple[list[Path], list[str]]:
    """The files that one source names, in the order of their paths, and notes on what is left out.

    `key` names the source in errors.
    """
    with reading_input(key):
        root, found = _local_files(source)
        if not found and not os.path.exists(source):
            problem = "does not exist" if glob.escape(source) == source else "matches no file"
            raise InputError(
                f"{key}: {source} {problem}. Data is not uploaded, so use a path that the workers can see."
            )
        relative = [str(file.relative_to(root)) for file in found]
        names, notes = select(key, str(root), relative, split, lambda name: os.path.realpath(root / name))
        files = _each_once(key, [root / name for name in names])
        if not any(file.stat().st_size for file in files):
            raise InputError(f"{key}: {source} is empty. Use a file with some text in it.")
    return files, notes


def find_objects(
    key: str, source: BucketPath, split: str | None = None
) -> tuple[list[StoredObject], list[str]]:
    """As `find_files`, in the same order, for a bucket. Raises `OSError` if that cannot be reached."""
    if exact := source.object():
        root, found = source.parent, {source.name: exact}
    else:
        plain, pattern = _divided(source.key)
        root = BucketPath(source.scheme, source.bucket, plain)
        # Some tools mark a folder with an empty object, and an empty file is no document anyway.
        listed = {each.path.key.removeprefix(plain).lstrip("/"): each for each in root.objects() if each.size}
        found = {name: listed[name] for name in matching(pattern, listed)}
    if not any(each.size for each in found.values()):
        raise InputError(f"{key}: {source} matches no object with text in it.")
    names, notes = select(key, str(root), list(found), split)
    return [found[name] for name in names], notes


def check_sources(spec: JobSpec) -> None:
    """Looks for a job's data files, for a caller that sees the same files as the workers."""
    for source in local_sources(spec):
        find_files(*source)


def local_sources(spec: JobSpec) -> list[tuple[str, str, str | None]]:
    """The arguments of `find_files`. Buckets and the Hub are left to the workers and their credentials."""
    if spec.data is None:
        return []
    return [
        (key, source.path, source.split)
        for key, sources in spec.data.sources.items()
        for source in sources
        if not source.path.startswith("builtin:") and not is_url(source.path)
    ]


def matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """The `paths` that match the glob or lie under a folder that does, in order."""
    wanted, ranked = [part for part in pattern.split("/") if part], {}
    for path in paths:
        parts = path.split("/")
        for depth in range(len(parts) + 1):
            if not any(part.startswith(".") for part in parts[depth:]) and _matches(wanted, parts[:depth]):
                ranked["/".join(parts[:depth]), tuple(parts[depth:])] = path
                break
    return [ranked[rank] for rank in sorted(ranked)]


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """As in `glob`, only a pattern with a leading dot finds a hidden name."""
    if not pattern or not parts:
        return not parts and set(pattern) <= {"**"}
    is_shown = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or (is_shown and _matches(pattern, parts[1:]))
    return is_shown and fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])


def _divided(source: str) -> tuple[str, str]:
    """The folder that all of a glob's matches are in, and the rest of the glob."""
    parts = source.split("/")
    plain = list(itertools.takewhile(lambda part: glob.escape(part) == part, parts))
    return "/".join(plain), "/".join(parts[len(plain) :])


def _local_files(source: str) -> tuple[Path, list[Path]]:
    """The folder from which the files' paths tell their splits, and the files."""
    if os.path.exists(source):
        path = Path(source)
        return (path, list(_walk([path]))) if path.is_dir() else (path.parent, [path])
    # `glob` would follow links without end for `**`, so it gets only what comes before that.
    head, deep, tail = f"{source}/".partition("/**/")
    starts = [Path(match) for match in sorted(glob.glob(head if deep else source))]
    if deep:
        found = []
        for start in starts:
            if start.is_dir():
                under = [str(file.relative_to(start)) for file in _walk([start], "/." in f"/{tail}")]
                found += [start / name for name in matching(f"**/{tail}", under)]
    else:
        found = list(_walk(starts))
    # A folder with brackets in its name is escaped in a glob, and is still no part of a file's own path.
    depth = len(Path(_divided(source.replace("[[]", "_"))[0]).parts)
    return (Path(*found[0].parts[: min(depth, len(found[0].parts) - 1)]) if found else Path()), found


def _walk(starts: Sequence[Path], with_hidden: bool = False) -> Iterator[Path]:
    """The files in order. It enters a folder once, preferring its real path, and follows no link upward."""
    found, entered = [], set[Path]()
    pending = collections.deque(sorted(enumerate(starts), key=lambda start: start[1].is_symlink()))
    while pending:
        rank, path = pending.popleft()
        if not os.path.isdir(path):
            found.append((rank, path))
        elif (real := path.resolve()) not in entered and (path in starts or not _leads_up(path, real)):
            entered.add(real)
            for child in sorted(path.iterdir()):
                if with_hidden or not child.name.startswith("."):
                    (pending.append if child.is_symlink() else pending.appendleft)((rank, child))
    return (path for _, path in sorted(found) if not _is_a_loop(path))


def _leads_up(path: Path, real: Path) -> bool:
    return path.is_symlink() and any(above.resolve().is_relative_to(real) for above in path.parents)


def _is_a_loop(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _each_once(key: str, files: Sequence[Path]) -> list[Path]:
    """Removes duplicate paths to one file. The first that is not a link stays."""
    kept: dict[tuple[int, int] | Path, Path] = {}
    for file in sorted(files, key=Path.is_symlink):
        if not (os.path.exists(file) and stat.S_ISREG((status := file.stat()).st_mode)):
            raise InputError(f"{key}: {file} is not an ordinary file. Use a text file.")
        # Only a file with several names is known by its inode, since some mounted buckets make those up.
        kept.setdefault((status.st_dev, status.st_ino) if status.st_nlink > 1 else file.resolve(), file)
    chosen = set(kept.values())
    return [file for file in dict.fromkeys(files) if file in chosen]
