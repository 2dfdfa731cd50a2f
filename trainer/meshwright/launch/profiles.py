"""Fetching a profile from a worker on this host."""

import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

OUTCOME = "outcome"
"""The worker writes this file last. It is empty, or says what went wrong."""
NOTE = "note.txt"
"""What the user should know about the profile, if anything. It is in the archive too."""

_WRITING_SECONDS = 300
_POLL_SECONDS = 0.1


class ProfileError(Exception):
    """The message is one line."""


def take_profile(
    order: Callable[[str], None], has_ended: Callable[[], bool], seconds: float, scratch: Path
) -> IO[bytes]:
    """A temporary ZIP file of the profile. `order` tells the worker which folder to write in."""
    with tempfile.TemporaryDirectory(prefix="profile-", dir=scratch, ignore_cleanup_errors=True) as folder:
        order(folder)
        outcome, deadline = Path(folder, OUTCOME), time.monotonic() + seconds + _WRITING_SECONDS
        while not outcome.exists():
            if has_ended():
                raise ProfileError("The worker ended before its profile was written.")
            if time.monotonic() > deadline:
                raise ProfileError("The worker did not write its profile in time. Ask for fewer seconds.")
            time.sleep(_POLL_SECONDS)
        if problem := outcome.read_text():
            raise ProfileError(problem)
        file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115 (the caller closes it)
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path in (*Path(folder).glob("plugins/profile/*/*"), *Path(folder).glob(NOTE)):
                archive.write(path, path.name)
        return file
