"""The file that commits a checkpoint. docs/reference/checkpoints.md describes the format."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from meshwright.storage.errors import CheckpointError, DamageError
from meshwright.storage.locations import Location

FORMAT = 2
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class ArrayRecord:
    shape: list[int]
    dtype: str
    checksum: int


@dataclass(frozen=True)
class BaseRecord:
    """What a checkpoint leaves to its base: a folder that the job wrote once."""

    path: str
    """From the job's directory, such as `attempt-000001/base-5d41402abc4b`."""
    arrays: list[str]
    crc32: dict[str, int]
    """The CRC-32 of each of the model's files that is read from there."""


@dataclass(frozen=True)
class Standing:
    """How a run's evaluations have gone, up to a step."""

    held_out: str
    """Identifies the held-out data. Losses on other data cannot be compared with these."""
    loss: float | None = None
    """That of this very step, if it was evaluated and the loss is finite."""
    best_loss: float | None = None
    best_step: int | None = None
    """It may be 0, or another step that has no checkpoint."""
    misses: int = 0
    """The evaluations since that step."""
    since: int = 0
    """The step after which the run came to have this held-out data."""

    def uses_up(self, patience: int | None) -> bool:
        return patience is not None and self.misses >= patience

    @property
    def summary(self) -> str:
        if self.best_loss is None:
            return "No evaluation loss was finite."
        when = f"at step {self.best_step}" if self.best_step else "before training"
        count = "1 evaluation" if self.misses == 1 else f"{self.misses} evaluations"
        return f"The lowest evaluation loss was {self.best_loss:.4g}, {when}, and {count} came after it."


@dataclass(frozen=True)
class Manifest:
    step: int
    spec: dict[str, Any]
    """The job, with every choice made."""
    data_position: int
    """How many training rows have been used or passed over."""
    data_fingerprint: str
    arrays: dict[str, ArrayRecord]
    """The whole state, with the arrays that are in the base."""
    files: dict[str, int]
    """The size of each file that was written, by its path from the checkpoint's folder."""
    crc32: dict[str, int] = field(default_factory=dict)
    """The CRC-32 of each of those files."""
    base: BaseRecord | None = None
    standing: Standing | None = None
    """None for a job with no held-out data."""
    is_base: bool = False
    """Whether the folder is itself a base. Only its arrays and files then mean anything."""

    @property
    def bytes(self) -> int:
        """Without the base."""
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
        if (version := values.pop("format")) not in range(1, FORMAT + 1):
            raise CheckpointError(
                f"{folder} has format {version}, from a newer Meshwright. Upgrade to read it."
            )
        arrays = {name: ArrayRecord(**record) for name, record in values.pop("arrays").items()}
        for key, kind in (("base", BaseRecord), ("standing", Standing)):  # Format 1 has neither.
            values[key] = kind(**values[key]) if values.get(key) else None
        return cls(arrays=arrays, **values)


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
