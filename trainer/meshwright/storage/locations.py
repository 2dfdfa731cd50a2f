"""A place for files, in a file system or in a bucket."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from meshwright.spec.urls import is_url
from meshwright.storage.buckets import BucketPath
from meshwright.storage.folders import LocalPath

Location = LocalPath | BucketPath

_STAGING = "meshwright-staging-"


def locate(path: str | os.PathLike[str] | BucketPath) -> Location:
    if isinstance(path, BucketPath):
        return path
    if isinstance(path, str) and is_url(path):
        scheme, _, rest = path.partition("://")
        bucket, _, key = rest.partition("/")
        return BucketPath(scheme, bucket, key.strip("/"))
    return LocalPath(path)


@contextlib.contextmanager
def staging_folder() -> Iterator[LocalPath]:
    """A temporary folder for files on their way to a bucket. It first removes those of killed processes."""
    for other in Path(tempfile.gettempdir()).glob(f"{_STAGING}*"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_ctime > 10:  # A newer one may not be locked yet.
                with _locked(other):
                    shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=_STAGING, ignore_cleanup_errors=True) as folder, _locked(folder):
        yield LocalPath(folder)


@contextlib.contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
