"""A data file, and reading it wherever it is."""

import bz2
import functools
import gzip
import io
import lzma
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any

from meshwright.hub.datasets import HubPath
from meshwright.spec.objective import Records
from meshwright.storage import BucketPath, LocalPath, Location
from meshwright.storage.formats import Format, format_of, is_compressed

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
"""What a broken compressed file raises, besides an `OSError` with no number."""

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstd.open(
        file, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
    b"\xfd7zXZ\x00": lzma.open,
    **dict.fromkeys((b"BZh%d1AY" % level for level in range(1, 10)), bz2.open),
}
# File times may be this coarse. A file modified more recently could change again and keep its time.
_SETTLED_SECONDS = 3


class BadRecord(Exception):
    """`number` is a line or a row, counted from 1 in what was read. 0 means the file as a whole."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(number, problem)
        self.number, self.problem = number, problem


@dataclass(frozen=True)
class RecordOptions:
    """The job's settings for how a file's records are read."""

    text_field: str | None = None
    fields: tuple[tuple[str, str | None], ...] = ()
    """Pairs of our name for a field and the file's."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The chat template's variables."""
    records: Records = "documents"

    @property
    def key(self) -> tuple[Any, ...]:
        """Their part of a name in the cache."""
        return astuple(self)[:-1] if self.records == "documents" else astuple(self)


@dataclass(frozen=True)
class DataFile:
    path: Location | HubPath
    size: int
    options: RecordOptions
    version: str
    """The checksum from a bucket or the Hub, or a file's times."""
    is_settled: bool = True
    """Whether any change would show in `version`."""
    content: bytes | None = None
    """The bytes of a built-in source, which has no file."""

    @classmethod
    def local(cls, path: LocalPath, options: RecordOptions) -> "DataFile":
        status = path.stat()
        is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
        version = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return cls(path, status.st_size, options, version, is_settled)

    @functools.cached_property
    def format(self) -> Format:
        return format_of(self.path.name) if self.content is None else "json"

    def read_range(self, start: int, size: int) -> bytes:
        size = max(min(size, self.size - start), 0)
        if self.content is not None:
            return self.content[start : start + size]
        return self.path.read_range(start, size)

    def open(self, advance: Callable[[int], None]) -> io.BufferedReader:
        """Opens the file, and decompresses it if its first bytes are a compression format's magic number."""
        size = 2**23 if isinstance(self.path, BucketPath) else 2**20
        stream: io.BufferedReader = io.BufferedReader(RawReader(self, advance), min(size, self.size + 16))
        may_look_like_anything = self.format == "bin" and not is_compressed(self.path.name)
        head = b"" if may_look_like_anything else self.read_range(0, 8)
        for magic, decompress in _DECOMPRESSORS.items():
            if head.startswith(magic):
                return io.BufferedReader(decompress(stream), 2**20)
        return stream

    def has_changed(self) -> bool:
        if isinstance(self.path, BucketPath):
            return (found := self.path.object()) is None or found.version != self.version
        if isinstance(self.path, HubPath) or self.content is not None:
            return False
        return DataFile.local(self.path, self.options).version != self.version


class RawReader(io.RawIOBase):
    """Reads a file without decompressing it. `advance` is called with the size of each read."""

    def __init__(self, file: DataFile, advance: Callable[[int], None]) -> None:
        self._file, self._advance, self._position = file, advance, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._file.size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        block = self._file.read_range(self._position, len(buffer))
        buffer[: len(block)] = block
        self._position += len(block)
        self._advance(len(block))
        return len(block)
