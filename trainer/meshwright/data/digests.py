"""Digests of data files' content. They are cached, so that a file is hashed once for all jobs."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from meshwright.data.files import DataFile
from meshwright.storage import LocalPath, Location
from meshwright.storage.threads import in_parallel

_WORTH_A_NOTE_BYTES = 2**24


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def content_digests(files: Sequence[DataFile], notes: Location) -> list[str]:
    def of_file(file: DataFile) -> str:
        if not isinstance(file.path, LocalPath):
            return digest(file.size, file.version)

        def read() -> list[str]:
            if file.content is not None:
                return [hashlib.sha256(file.content).hexdigest()[:32]]
            with open(str(file.path), "rb") as stream:
                return [hashlib.file_digest(stream, "sha256").hexdigest()[:32]]

        return _remembered([file], notes, read)[0]

    if len(files) == 1:
        return [of_file(files[0])]
    return _remembered(files, notes, lambda: in_parallel(of_file, files))


def _remembered(files: Sequence[DataFile], notes: Location, work: Callable[[], list[str]]) -> list[str]:
    to_read = sum(file.size + 2**16 for file in files if isinstance(file.path, LocalPath))
    if to_read < _WORTH_A_NOTE_BYTES or not all(file.is_settled for file in files):
        return work()
    note = notes / digest([(str(file.path), file.version) for file in files])
    with contextlib.suppress(FileNotFoundError, ValueError):
        if len(found := note.read_bytes().decode().split()) == len(files):
            return found
    note.write_whole("\n".join(found := work()))
    return found
