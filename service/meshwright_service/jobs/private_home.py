"""Keeps the paths of members' jobs out of the home of a service that has no relay to open them."""

import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from meshwright.spec import JobSpec
from meshwright.spec.urls import is_url
from meshwright.storage import StorageRoot
from meshwright_service.jobs.errors import Denied

_OPENED = ("attempt-", "tensorboard")


class PrivateHome:
    def __init__(self, home: Path, storage: StorageRoot) -> None:
        self._home = _real(home)
        # Earlier jobs may be in the home's own folders, even if --storage names another place now.
        roots = [home, storage.path] if isinstance(storage.path, Path) else [home]
        self._shared = [_real(root) / name for root in roots for name in ("checkpoints", "cache")]

    def check_spec(self, spec: JobSpec) -> None:
        """Looks at every text that could be a path, so that no key is forgotten, and follows links."""
        for key, text in _texts(spec.document()):
            if text.startswith(("/", "~")) and "\0" not in text:
                self._check(key, os.path.expanduser(text))
        for key, pattern in spec.data.paths if spec.data else ():
            if os.path.isabs(pattern) and "\0" not in pattern and self._may_be_reached_by(_real(pattern)):
                raise Denied(
                    f"{key}: {pattern} takes in the service's home folder, which only an admin's job may "
                    "read. Name the data's own folder."
                )

    def check_directory(self, directory: str) -> None:
        """Call it just before the service opens a directory, since a job may have changed what is there."""
        if not directory or is_url(directory):
            return
        self._check("checkpoint.directory", directory)
        for folder, folders, files in os.walk(directory):
            if folder == directory:  # The service opens nothing else, and the job may keep links of its own.
                folders[:] = [name for name in folders if name.startswith(_OPENED)]
                files = [name for name in files if name.startswith(_OPENED)]
            for path in (os.path.join(folder, name) for name in (*folders, *files)):
                if os.path.islink(path):
                    raise Denied(
                        f"checkpoint.directory: {path} is a link, which the service does not follow for a "
                        "member's job. Put the files themselves there."
                    )

    def _check(self, key: str, path: str) -> None:
        if self._is_private(_real(path)):
            raise Denied(
                f"{key}: {path[:200]} leads into the service's home folder, which only an admin's job may "
                "use. Name another place."
            )

    def _is_private(self, path: PurePath) -> bool:
        return path.is_relative_to(self._home) and not any(map(path.is_relative_to, self._shared))

    def _may_be_reached_by(self, pattern: PurePath) -> bool:
        """Whether a folder or a glob has files of the home among its own."""
        for wanted, name in zip(pattern.parts, self._home.parts, strict=False):
            if wanted == "**":
                return True
            if wanted != name and not fnmatch.fnmatchcase(name, wanted):
                return False
        return not any(map(pattern.is_relative_to, self._shared))


def _real(path: str | Path) -> PurePath:
    return PurePath(os.path.realpath(path))


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _texts(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner, key)
