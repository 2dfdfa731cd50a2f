"""The base that a run's checkpoints share: the arrays that never change, and the model's files."""

import hashlib
import zlib
from dataclasses import dataclass

from meshwright.storage import ArrayRecord, Checkpoint, Claim, Manifest
from meshwright.storage.checkpoint import MODEL_FILES
from meshwright.storage.manifest import BaseRecord


@dataclass(frozen=True)
class Base:
    folder: Checkpoint
    arrays: dict[str, ArrayRecord]
    crc32: dict[str, int]
    """Of its files, by their names."""

    @classmethod
    def of(cls, checkpoint: Checkpoint | None, claim: Claim) -> "Base | None":
        """The base of one of the directory's own checkpoints. Restoring that has proved the base whole."""
        if checkpoint is None or (found := checkpoint.base()) is None:
            return None
        folder = Checkpoint(0, claim.directory.path / found.path.parent.name / found.path.name)
        return cls(folder, found.manifest().arrays, found.manifest().crc32)

    @classmethod
    def new(cls, claim: Claim, arrays: dict[str, ArrayRecord], files: dict[str, bytes]) -> "Base":
        """One to be written. Every host gives it the same name, which no other job's base has."""
        name = hashlib.sha256(repr((claim.token, sorted(arrays.items()))).encode()).hexdigest()[:12]
        crc32 = {file: zlib.crc32(x) for file, x in files.items() if file.startswith(f"{MODEL_FILES}/")}
        return cls(claim.base(name), arrays, crc32)

    def shared(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """Those of `files` that it holds. One that a resume has changed goes into each checkpoint instead."""
        held = {name: content for name, content in files.items() if name in self.crc32}
        return {name: content for name, content in held.items() if zlib.crc32(content) == self.crc32[name]}

    def manifest(self) -> Manifest:
        """Its own, still without its files."""
        return Manifest(0, {}, 0, "", self.arrays, files={}, is_base=True)

    def record(self, shared: dict[str, bytes]) -> BaseRecord:
        """What a checkpoint's manifest says of it."""
        return BaseRecord(self.folder.name, sorted(self.arrays), {name: self.crc32[name] for name in shared})
