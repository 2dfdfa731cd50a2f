"""The file that commits a checkpoint. docs/reference/checkpoints.md describes the format."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from meshwright.storage.errors import CheckpointError, DamageError
from meshwright.storage.locations import Location

FORMAT = 1
MANIFEST = "manifest.json"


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
    """How many training rows have been used or passed over."""
    data_fingerprint: str
    arrays: dict[str, ArrayRecord]
    files: dict[str, int]
    """The size of each file that was written, by its path from the checkpoint's folder."""
    crc32: dict[str, int] = field(default_factory=dict)
    """The CRC-32 of each of those files."""

    @property
    def bytes(self) -> int:
        return sum(self.files.values())

    def write(self, folder: Location) -> None:
        """Writes the manifest with the format's version, and with a digest by which damage is detected."""
        values = {"format": FORMAT, **dataclasses.asdict(self)}
        (folder / MANIFEST).write_whole(json.dumps({**values, "sha256": _digest(values)}, indent=1) + "\n")

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        try:
            values = json.loads((folder / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise DamageError(f"{folder} is damaged: {MANIFEST} is missing.") from None
        except ValueError:
            values = None
        if not isinstance(values, dict) or values.pop("sha256", None) != _digest(values):
            raise DamageError(f"{folder} is damaged: {MANIFEST} does not match its checksum.")
        if (version := values.pop("format")) != FORMAT:
            raise CheckpointError(
                f"{folder} has format {version}, from a newer Meshwright. Upgrade to read it."
            )
        arrays = {name: ArrayRecord(**record) for name, record in values.pop("arrays").items()}
        return cls(arrays=arrays, **values)


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
