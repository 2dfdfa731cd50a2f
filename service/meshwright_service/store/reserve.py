"""Room that the store keeps back on its disk, so that a job can be stopped or deleted when that is full."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

RESERVE_BYTES = 32 * 2**20
_PORTION_BYTES = 2**20
_SHARE_OF_A_SMALL_DISK = 8


class Reserve:
    def __init__(self, store: Path) -> None:
        self._path = store.with_suffix(".reserve")
        self._wanted = RESERVE_BYTES
        with contextlib.suppress(OSError):  # Opening the store then says what is wrong.
            disk = shutil.disk_usage(store.parent)
            self._wanted = min(RESERVE_BYTES, disk.total // _SHARE_OF_A_SMALL_DISK)
            if disk.free < _PORTION_BYTES:
                self.release()  # A service that starts writes a few small files.

    @property
    def is_low(self) -> bool:
        return self._size() <= self._wanted // 2

    def release(self) -> bool:
        """Gives back a little, since whatever filled the disk may take it first. False if none is left."""
        if size := self._size():
            os.truncate(self._path, max(size - min(_PORTION_BYTES, self._wanted // 8), 0))
        return size > 0

    def refill(self) -> bool:
        """Takes what the disk can spare. Returns whether there is room for the store's other changes."""
        spare, size = shutil.disk_usage(self._path.parent).free - 2 * _PORTION_BYTES, self._size()
        if size < self._wanted and spare > _PORTION_BYTES:
            more = min(self._wanted - size, spare // 2)
            with contextlib.suppress(OSError), self._path.open("ab") as file:
                if sys.platform == "linux":
                    os.posix_fallocate(file.fileno(), size, more)
                else:
                    file.write(bytes(more))
        return spare > 0

    def _size(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0
