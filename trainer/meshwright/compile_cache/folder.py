"""The folder of compiled programs: which ones workers use, which ones failed, and which ones to evict.

Each worker appends to a journal in the folder, and holds a lock on it for as long as it lives. Where locks
do not reach other hosts, a live worker looks dead. That costs at most a compile, since a worker never
reads a program's file twice.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import re
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from meshwright.storage.caches import CachedFile, Limit, Use, least_recently_used, list_files

LIMIT = Limit("MESHWRIGHT_COMPILE_CACHE_GB", default_gb=10, disk_share=0.1)

_ENTRY = re.compile(r"([\w-]+)-[0-9a-f]{64}(?:-[0-9a-f]{8})?\.(program|partial)")
_JOURNAL = re.compile(r"[0-9a-f]{32}\.journal")
_DIGEST_BYTES = 32
_TAKE_OVER_SECONDS = 30
_WRITING_SECONDS = 3600
_TRIM_SHARE = 0.01
"""The folder is listed again when a worker has written this share of its limit."""


class CompileCache:
    """Files with checksums. A damaged entry counts as missing, and one that cannot be written is skipped.

    An entry is on trial from when it is read or written until it has `passed`. The journal has a line
    `trying NAME` or `passed NAME` for each change, so an entry that kills its worker can be dropped later.
    """

    current: ClassVar["CompileCache | None"] = None
    """The one that this process compiles through."""

    def __init__(self, folder: Path, tag: Callable[[], str] = str) -> None:
        self._folder, self._tag, self._limit = folder, tag, LIMIT.bytes_at(folder)
        self._until_trim = 0.0
        self._collected: dict[int, list[str]] = {}
        self._lock = threading.Lock()
        self._journal: Path | None = None
        self._descriptor = -1
        self._on_trial: set[str] = set()

    def read(self, key: str) -> bytes | None:
        path = self._folder / self.name_of(key)
        try:
            content = path.read_bytes()
            digest, packed = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
            if hashlib.sha256(packed).digest() != digest:
                return None
            program = zlib.decompress(packed)
        except (OSError, zlib.error):
            return None
        self._use(path.name)
        with contextlib.suppress(OSError):
            os.utime(path)
        return program

    def write(self, key: str, program: Callable[[], bytes]) -> None:
        """Of the hosts that share a folder, the first one writes."""
        partial = self._folder / f"{key}.partial"
        self._use(self.name_of(key))
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            if partial.exists() and time.time() - partial.stat().st_mtime > _TAKE_OVER_SECONDS:
                partial.unlink()  # Its writer was killed.
            file = partial.open("xb")
            try:
                with file:
                    packed = zlib.compress(program(), 1)
                    self._make_room(_DIGEST_BYTES + len(packed))
                    file.write(hashlib.sha256(packed).digest() + packed)
                os.replace(partial, self._folder / self.name_of(key))
            except BaseException:
                partial.unlink()
                raise

    def name_of(self, key: str) -> str:
        return f"{key}{self._tag()}.program"

    def drop(self, names: Collection[str], error: Exception) -> None:
        for name in names:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            print(f"{name} has failed, so it is dropped from the compile cache. {reason}", flush=True)
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[str]]:
        """Gives the names of the entries that this thread reads and writes in the block."""
        try:
            yield self._collected.setdefault(threading.get_ident(), [])
        finally:
            self._collected.pop(threading.get_ident(), None)

    def on_trial(self) -> set[str]:
        with self._lock:
            return set(self._on_trial)

    def trying(self, names: Collection[str]) -> None:
        with self._lock:
            self._on_trial.update(names)
            self._append("trying", names)

    def passed(self, names: Collection[str]) -> None:
        with self._lock:
            self._on_trial.difference_update(names)
            self._append("passed", names)

    def open_journal(self) -> None:
        """First drops the programs that earlier workers died with. A read-only folder gets no journal."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            for name in settle_journals(self._folder):
                print(
                    f"A worker ended while it tried {name}, so that is dropped from the compile cache.",
                    flush=True,
                )
            path = self._folder / f"{uuid.uuid4().hex}.journal"
            # Until it is locked it has another name, or it could be taken for a dead worker's.
            draft = path.with_suffix(".opening")
            self._descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._journal = draft.replace(path)

    def close_journal(self) -> None:
        """Drops the programs that are still on trial."""
        with self._lock:
            path, self._journal = self._journal, None
        if path:
            os.close(self._descriptor)
            with contextlib.suppress(OSError):
                _settle(path, path.read_text(errors="replace"))

    def _append(self, word: str, names: Collection[str]) -> None:
        if self._journal:
            with contextlib.suppress(OSError):
                os.write(self._descriptor, "".join(f"{word} {name}\n" for name in names).encode())

    def _use(self, name: str) -> None:
        self.trying([name])
        self._collected.get(threading.get_ident(), []).append(name)

    def _make_room(self, size: int) -> None:
        self._until_trim -= size
        if self._until_trim < 0:
            self._until_trim = _TRIM_SHARE * self._limit
            trim(self._folder, (1 - _TRIM_SHARE) * self._limit - size)


def settle_journals(folder: Path) -> list[str]:
    """Removes the journals of workers that have ended. Returns the programs that it dropped with them."""
    dropped = []
    for path, text, is_live in _journals(folder):
        if not is_live:
            with contextlib.suppress(OSError):
                dropped += _settle(path, text)
    return dropped


def survey(folder: Path) -> list[CachedFile]:
    """Our files in `folder`, which may hold others too."""
    listed, now = list_files(folder), time.time()
    if not listed:
        return []
    held = {name for _, text, is_live in _journals(folder) if is_live for name in _last_words(text)}
    files = []
    for file in listed:
        if match := _ENTRY.fullmatch(file.name):
            is_being_written = match[2] == "partial" and now - file.last_used < _WRITING_SECONDS
            if is_being_written or file.name in held:
                file = dataclasses.replace(file, use=Use.IN_USE, last_used=now)
            files.append(dataclasses.replace(file, label=match[1]))
    return files


def trim(folder: Path, limit: float) -> list[CachedFile]:
    """Evicts the least recently used programs until the rest fit in `limit` bytes, and returns them."""
    return _remove(folder, least_recently_used(survey(folder), limit))


def clear(folder: Path) -> list[CachedFile]:
    files = [file for file in survey(folder) if file.use is Use.UNUSED]
    if files:
        settle_journals(folder)
    return _remove(folder, files)


def _remove(folder: Path, files: Iterable[CachedFile]) -> list[CachedFile]:
    removed = []
    for file in files:
        with contextlib.suppress(PermissionError):  # Another user's, in a shared folder.
            (folder / file.name).unlink(missing_ok=True)
            removed.append(file)
    return removed


def _journals(folder: Path) -> Iterator[tuple[Path, str, bool]]:
    """Each journal in the folder, with its text and whether its worker is alive."""
    for name in filter(_JOURNAL.fullmatch, os.listdir(folder)):
        try:
            with (folder / name).open(errors="replace") as file:
                is_live = _is_locked(file.fileno())
                text = file.read()
        except OSError:
            continue
        yield folder / name, text, is_live


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _last_words(text: str) -> dict[str, str]:
    """For each program in a journal, `trying` or `passed`."""
    lines = (line.partition(" ") for line in text.splitlines())
    return {name: word for word, _, name in lines if _ENTRY.fullmatch(name)}


def _settle(journal: Path, text: str) -> list[str]:
    dropped = []
    for name, word in _last_words(text).items():
        with contextlib.suppress(OSError):
            if word == "trying":
                journal.with_name(name).unlink()
                dropped.append(name)
            else:  # A worker may have run it for a month since it read it.
                os.utime(journal.with_name(name))
    journal.unlink(missing_ok=True)
    return dropped
