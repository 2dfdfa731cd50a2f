"""Writing small files so that they survive a power cut whole, or not at all."""

import os
import uuid
from pathlib import Path


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.touch(mode)
        draft.write_text(text, encoding="utf-8")
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)


def flush(path: Path) -> None:
    """Waits until a file, or the list of a folder's entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot flush a folder, and need not.
            raise
    finally:
        os.close(descriptor)
