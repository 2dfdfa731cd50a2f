"""TensorBoard's event files, in a job's checkpoint directory. Each attempt writes files of its own."""

import re
import struct

import google_crc32c

from meshwright.storage.buckets import BucketPath
from meshwright.storage.locations import Location

FOLDER = "tensorboard"
# A bucket cannot append, so there a file is written whole each time, up to this size.
_OBJECT_BYTES = 2**20


class EventFiles:
    def __init__(self, directory: Location, attempt: int, header: bytes) -> None:
        """Each file starts with the event `header`."""
        self._folder, self._attempt, self._header = directory / FOLDER, attempt, _record(header)
        self._part = 0
        self._written = b""
        """In a bucket, the current object's content. For a local file, only whether it is empty matters."""

    def append(self, events: list[bytes]) -> None:
        """After an `OSError`, the same events may be given again."""
        new = (b"" if self._written else self._header) + b"".join(map(_record, events))
        # TensorBoard reads a folder's files in the order of their names.
        path = self._folder / f"events.out.tfevents.{self._attempt:06d}.{self._part:06d}.meshwright"
        if isinstance(path, BucketPath):
            path.write_bytes(self._written + new)
            self._written += new
            if len(self._written) >= _OBJECT_BYTES:
                self._part, self._written = self._part + 1, b""
            return
        path.parent.mkdir(exist_ok=True)
        with path.open("ab", buffering=0) as file:
            end = file.tell()
            try:
                if file.write(new) != len(new):
                    raise OSError("The disk is full.")
            except OSError:
                file.truncate(end)  # A reader stops for good at half a record.
                raise
        self._written = new


def delete_event_files(directory: Location, attempt: int) -> None:
    folder = directory / FOLDER
    name = re.compile(rf"events\.out\.tfevents\.{attempt:06d}\.[0-9]+\.meshwright")
    if ours := list(filter(name.fullmatch, folder.names())):
        folder.remove(ours)
    if not folder.names():
        folder.remove_empty_folders()


def _record(event: bytes) -> bytes:
    """Frames an event in the TFRecord format. TensorBoard's own writer takes half a second to import."""
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
