"""Paths in S3 and Google Cloud Storage."""

import contextlib
import errno
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.spec import InputError
from meshwright.storage.clients import client_for
from meshwright.storage.folders import BLOCK_BYTES
from meshwright.storage.threads import in_parallel

_EXTRAS = {"s3": "s3", "gs": "gcs"}
_PART_BYTES = 2**25
_PARTS_AT_ONCE = 2
_UNCOMPRESSED = {"Content-Type": "application/x-meshwright"}
"""SeaweedFS compresses an object unless it comes in one request with a type that says more than "bytes".
It then inflates megabytes for each small range that is read."""


@dataclass(frozen=True)
class StoredObject:
    path: "BucketPath"
    size: int
    version: str
    """The store's checksum of it, or else what changes when the content does."""
    modified: float


@dataclass(frozen=True)
class BucketPath:
    """A path in a bucket. It has the methods of `LocalPath`, and raises `OSError` as they do."""

    scheme: str
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self.scheme, self.bucket, f"{self.key}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.scheme, self.bucket, self.key.rpartition("/")[0])

    def names(self) -> list[str]:
        with self._store() as store:
            listing = store.list_with_delimiter(self.key or None)
        keys = [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])]
        return [key.rpartition("/")[2] for key in keys if key != self.key]

    def files(self) -> list[str]:
        return [found.path.key.removeprefix(self.key).lstrip("/") for found in self.objects()]

    def objects(self) -> list[StoredObject]:
        """All objects under this path, at any depth."""
        with self._store() as store:
            entries = store.list(self.key or None).collect()
        return [self._describe(entry) for entry in entries if entry["path"] != self.key]

    def object(self) -> StoredObject | None:
        """The object with exactly this key, or None."""
        with contextlib.suppress(FileNotFoundError), self._store(may_be_missing=True) as store:
            return self._describe(store.head(self.key)) if self.key else None
        return None

    def blocks(self) -> Iterator[bytes]:
        try:
            with self._store(may_be_missing=True) as store:
                yield from map(bytes, store.get(self.key).stream(min_chunk_size=BLOCK_BYTES))
        except FileNotFoundError:
            if self.name in self.parent.names():  # As from a store that is still starting.
                raise OSError(errno.EIO, "the store lists it, and does not give it", str(self)) from None
            raise

    def read_bytes(self) -> bytes:
        return b"".join(self.blocks())

    def read_range(self, start: int, size: int) -> bytes:
        """Returns fewer bytes if the object ends sooner. `start` must lie inside it."""
        with self._store(may_be_missing=True) as store:
            return bytes(store.get_range(self.key, start=start, length=size)) if size else b""

    def write_whole(self, text: str) -> None:
        self.write_bytes(text.encode())

    def write_bytes(self, data: bytes) -> None:
        self._put(data, len(data))

    def create(self, text: str) -> None:
        with self._store() as store:
            store.put(self.key, text.encode(), mode="create")

    def take(self, source: Path, names: Collection[str]) -> None:
        in_parallel(lambda name: (self / name)._put(source / name, (source / name).stat().st_size), names)

    def remove(self, names: Collection[str]) -> None:
        def delete(name: str) -> None:
            target = self / name
            with contextlib.suppress(FileNotFoundError), target._store(may_be_missing=True) as store:
                store.delete(target.key)

        in_parallel(delete, names)

    def remove_empty_folders(self) -> None:
        """Does nothing, since a bucket has no folders."""

    def _put(self, content: bytes | Path, size: int) -> None:
        with self._store() as store:
            store.put(
                self.key,
                content,
                attributes=_UNCOMPRESSED,
                use_multipart=size > _PARTS_AT_ONCE * _PART_BYTES,
                chunk_size=_PART_BYTES,
                max_concurrency=_PARTS_AT_ONCE,
            )

    def _describe(self, entry: Any) -> StoredObject:
        path = BucketPath(self.scheme, self.bucket, entry["path"])
        # Some stores quote the tag in a header, and not in a listing.
        tag = (entry["e_tag"] or "").strip('"')
        version = f'"{tag}"' if tag else f"{path} {entry['last_modified']}"
        return StoredObject(path, entry["size"], version, entry["last_modified"].timestamp())

    @contextlib.contextmanager
    def _store(self, may_be_missing: bool = False) -> Iterator[Any]:
        """Yields the client. Unless an object `may_be_missing`, "not found" means the bucket is down."""
        try:
            yield client_for(self.scheme, self.bucket)
        except ImportError as error:
            raise InputError(
                f"{self}: {self.scheme}:// needs {error.name}. Install meshwright[{_EXTRAS[self.scheme]}] "
                "on every host."
            ) from None
        except Exception as error:  # The client's errors, and those of the credentials, share no base class.
            is_missing = may_be_missing and isinstance(error, FileNotFoundError)
            exists = type(error).__name__ in ("AlreadyExistsError", "PreconditionError")
            code = errno.ENOENT if is_missing else errno.EEXIST if exists else errno.EIO
            raise OSError(code, _reason(error), str(self)) from error


def _reason(error: Exception) -> str:
    summary = " ".join(str(error).partition("\n\nDebug source")[0].split())
    reason = summary.rpartition(" - ")[2] or type(error).__name__
    return reason.replace("HTTP error: error sending request", "the store does not answer")
