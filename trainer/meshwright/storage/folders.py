"""Paths in a file system, with the operations that buckets have too."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path, PosixPath

from meshwright.storage.files import flush, write_whole

BLOCK_BYTES = 2**23


class LocalPath(PosixPath):
    def names(self) -> list[str]:
        """The names of the folder's entries, or none if it is missing. Any other error is raised."""
        try:
            return os.listdir(self)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> list[str]:
        """The relative paths of all files under this folder, at any depth."""
        return [
            Path(folder, name).relative_to(self).as_posix()
            for folder, _, names in os.walk(self)
            for name in names
        ]

    def blocks(self) -> Iterator[bytes]:
        with self.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                yield block

    def read_range(self, start: int, size: int) -> bytes:
        """Returns fewer bytes if the file ends sooner."""
        with self.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def write_whole(self, text: str) -> None:
        self.parent.mkdir(parents=True, exist_ok=True)
        write_whole(self, text)
        flush(self.parent.parent)

    def create(self, text: str) -> None:
        """Creates the file exclusively, and so raises `FileExistsError` for all callers but the first."""
        self.parent.mkdir(parents=True, exist_ok=True)
        with self.open("x", encoding="utf-8") as file:
            file.write(text)
        for path in (self, self.parent, self.parent.parent):
            flush(path)

    def take(self, source: Path, names: Collection[str]) -> None:
        """Moves files here from a folder on the same file system, and flushes them to the disk."""
        folders = {self / folder for name in names for folder in Path(name).parents}
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            flush(source / name)
            (source / name).replace(self / name)
        for folder in folders:
            flush(folder)

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                (self / name).unlink()

    def remove_empty_folders(self) -> None:
        """Removes the empty folders under this one, and then this one if it is empty."""
        for folder, _, _ in os.walk(self, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
