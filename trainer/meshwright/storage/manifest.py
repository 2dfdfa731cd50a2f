"""The file that commits a checkpoint. docs/checkpoints.md describes the format."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.storage.files import write_whole

FORMAT = 1
MANIFEST = "manifest.json"


class CheckpointError(Exception):
    """A checkpoint cannot be written, or cannot be trusted. The message is one line."""


@dataclass(frozen=True)
class ArrayRecord:
    shape: list[int]
    dtype: str
    checksum: int


@dataclass(frozen=True)
class Manifest:
    step: int
    spec: dict[str, Any]
    """The job, with every choice made."""
    data_position: int
    """How many training rows have been used."""
    data_fingerprint: str
    arrays: dict[str, ArrayRecord]
    files: dict[str, int]
    """The size of each file that was written, by its path from the checkpoint's folder."""

    @property
    def bytes(self) -> int:
        return sum(self.files.values())

    def write(self, folder: Path) -> None:
        write_record(folder / MANIFEST, dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        values = read_record(folder / MANIFEST)
        arrays = {name: ArrayRecord(**record) for name, record in values.pop("arrays").items()}
        return cls(arrays=arrays, **values)


def write_record(path: Path, values: dict[str, Any]) -> None:
    """Writes JSON with the format's version and a digest, so that damage to it shows."""
    values = {"format": FORMAT, **values}
    write_whole(path, json.dumps({**values, "sha256": _digest(values)}, indent=1) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        values = None
    if not isinstance(values, dict) or values.pop("sha256", None) != _digest(values):
        raise CheckpointError(f"{path} is damaged.")
    if (version := values.pop("format")) != FORMAT:
        raise CheckpointError(f"{path} has format {version}, from a newer Meshwright. Upgrade to read it.")
    return values


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
