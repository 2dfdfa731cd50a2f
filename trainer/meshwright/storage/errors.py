"""What can go wrong with stored files. Each message is one line."""

import contextlib
import errno
from collections.abc import Iterator

from meshwright.spec import InputError

_TRANSIENT = {errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN}


class CheckpointError(Exception):
    """Checkpoints cannot be used, and trying again would not help."""


class DamageError(CheckpointError):
    """A checkpoint's files were read, and are not what was written."""


class StorageError(Exception):
    """Files cannot be read or written for now. That does not mean that they are damaged."""


@contextlib.contextmanager
def reaching(key: str) -> Iterator[None]:
    """Turns the system's errors into a `StorageError` that names the job's `key`."""
    try:
        yield
    except OSError as error:
        raise StorageError(_describe(key, error)) from error


@contextlib.contextmanager
def reading_input(key: str) -> Iterator[None]:
    """For a path that the user gave. An `OSError` is bad input, unless the disk is full or unreachable."""
    try:
        yield
    except OSError as error:
        raise (StorageError if error.errno in _TRANSIENT else InputError)(_describe(key, error)) from None


def _describe(key: str, error: OSError) -> str:
    reason = (error.strerror or str(error)).removesuffix(".")
    return f"{key}: cannot use {error.filename or 'it'}: {reason}."
