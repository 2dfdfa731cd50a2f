"""The format of the data cache's files: a JSON header, and then arrays. Each is written atomically."""

import contextlib
import errno
import json
import re
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from meshwright.spec import InputError
from meshwright.storage import LocalPath, Location
from meshwright.storage.files import flush
from meshwright.storage.locations import staging_folder

FORMAT = "v2"
"""The cache's folder for this format. A new format needs only a new folder, since files can be rebuilt."""

HEADER_BYTES = 2048

DRAFT = re.compile(r"\.[0-9a-f]{32}(\.[0-9a-f]{32})?")
"""The name of a file that is being written."""

ABANDONED_SECONDS = 6 * 3600


@dataclass(frozen=True)
class Entry:
    path: Location
    header: dict[str, Any]

    @classmethod
    def open(cls, path: Location) -> "Entry | None":
        """Reads a file's header. Returns None if the file is missing or truncated."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            header = json.loads(path.read_range(0, HEADER_BYTES))
            size = path.stat().st_size if isinstance(path, Path) else getattr(path.object(), "size", None)
            return cls(path, header) if size == header["bytes"] else None
        return None


def read_array(path: Location, offset: int, dtype: np.dtype, first: int, count: int) -> np.ndarray:
    try:
        content = path.read_range(offset + first * dtype.itemsize, count * dtype.itemsize)
    except FileNotFoundError:  # The cache was cleared during the job. Its next attempt refills it.
        raise OSError(errno.ESTALE, "it has been removed", str(path)) from None
    if len(content) != count * dtype.itemsize:
        raise InputError(f"data.cache: {path} is cut short. Delete it, and it is made again.")
    return np.frombuffer(content, dtype)


@contextlib.contextmanager
def writing(path: Location) -> Iterator[tuple[BinaryIO, dict[str, Any]]]:
    """Yields the open file, positioned after the header, and the header for the caller to fill in."""
    with contextlib.ExitStack() as stack:
        if isinstance(path, LocalPath):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{uuid.uuid4().hex}")
            stack.callback(draft.unlink, missing_ok=True)
        else:
            draft = stack.enter_context(staging_folder()) / path.name
        header: dict[str, Any] = {}
        with draft.open("wb") as file:
            file.write(bytes(HEADER_BYTES))
            yield file, header
            text = json.dumps(header | {"bytes": file.tell()}).encode().ljust(HEADER_BYTES)
            assert len(text) == HEADER_BYTES
            file.seek(0)
            file.write(text)
        if isinstance(path, LocalPath):
            flush(draft)
            draft.replace(path)
        else:
            path.parent.take(draft.parent, [path.name])


def sweep(folder: Location) -> None:
    """Removes the drafts of processes that were killed."""
    if not isinstance(folder, LocalPath):
        return
    for draft in folder.glob(".*"):
        with contextlib.suppress(OSError):
            if DRAFT.fullmatch(draft.name) and time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
                draft.unlink()
