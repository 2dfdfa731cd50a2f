"""A job's checkpoint directory: who may write in it, which checkpoints count, and which may go.

attempt-000002/            made by the attempt that claimed this number, and written by no other
    start.json             the step that it went on from
    step-000000250/
        arrays/            Orbax's files
        manifest.json      written last: without it there is no checkpoint
"""

import contextlib
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from meshwright.spec import InputError
from meshwright.spec.errors import one_of
from meshwright.storage.files import flush
from meshwright.storage.manifest import MANIFEST, CheckpointError, Manifest, read_record, write_record

_START = "start.json"
_ARRAYS = "arrays"
_UNFINISHED_ARRAYS = f"step-*/{_ARRAYS}.orbax-checkpoint-tmp*"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path

    @property
    def arrays(self) -> Path:
        return self.path / _ARRAYS

    def manifest(self) -> Manifest:
        return Manifest.read(self.path)

    def delete(self) -> None:
        """Removes what the manifest lists. A file that someone else put here stays."""
        files = self.manifest().files
        (self.path / MANIFEST).unlink()
        # Going by what is here, and not by the manifest's text, no name can lead out of the folder.
        for path in sorted(self.path.rglob("*"), reverse=True):
            if path.relative_to(self.path).as_posix() in files:
                path.unlink()
            elif path.is_relative_to(self.arrays):
                _remove_if_empty(path)
        _remove_if_empty(self.path)


@dataclass(frozen=True)
class CheckpointDirectory:
    path: Path

    def checkpoints(self) -> list[Checkpoint]:
        """The committed checkpoints of the present run, oldest first.

        An attempt that went on from step N sets aside what earlier attempts saved past N, even if they
        save it later. Those stay on the disk.
        """
        found: dict[int, Checkpoint] = {}
        ceiling = math.inf
        for _, attempt in reversed(self.attempts()):
            for checkpoint in _committed(attempt):
                if checkpoint.step <= ceiling:
                    found.setdefault(checkpoint.step, checkpoint)
            if (start := _start_of(attempt)) is not None:
                ceiling = min(ceiling, start)
        return [found[step] for step in sorted(found)]

    def starting_point(self, step: int | None = None) -> Checkpoint | None:
        """The checkpoint at `step`, or the newest. None only where no work was ever saved."""
        if (self.path / MANIFEST).exists() or (self.path / _START).exists() or _numbered(self.path, "step"):
            raise InputError(
                f"checkpoint.directory: {self.path} is only a part of a job's directory. Use the folder that "
                "holds attempt-NNNNNN/step-NNNNNNNNN, or put the checkpoint in such folders."
            )
        checkpoints = {checkpoint.step: checkpoint for checkpoint in self.checkpoints()}
        if step is not None and step not in checkpoints:
            choices = f"Use {one_of(checkpoints)}." if checkpoints else "It has none."
            raise InputError(f"step: {self.path} has no checkpoint at step {step}. {choices}")
        if checkpoints:
            return checkpoints[max(checkpoints) if step is None else step]
        for _, attempt in self.attempts():
            # A crash in the first save leaves one step without a manifest. More than that was real work.
            if _start_of(attempt) or _committed(attempt) or len(_numbered(attempt, "step")) > 1:
                raise CheckpointError(
                    f"{self.path} held checkpoints, but none is whole now. Bring one back, or use another "
                    "checkpoint.directory to start from step 0."
                )
        return None

    def claim(self) -> "Claim":
        """Takes the next attempt number, which ends every earlier attempt's right to commit or delete."""
        self.path.mkdir(parents=True, exist_ok=True)
        number = max((number for number, _ in self.attempts()), default=0)
        while True:
            claim = Claim(self, number := number + 1)
            with contextlib.suppress(FileExistsError):
                claim.path.mkdir()
                flush(self.path)
                return claim

    def delete(self) -> None:
        """Removes all that Meshwright wrote here, set-aside checkpoints too, and nothing else."""
        for _, attempt in self.attempts():
            for checkpoint in _committed(attempt):
                checkpoint.delete()
            _remove_unfinished(attempt)
            (attempt / _START).unlink(missing_ok=True)
            _remove_if_empty(attempt)
        _remove_if_empty(self.path)

    def attempts(self) -> list[tuple[int, Path]]:
        return _numbered(self.path, "attempt")


@dataclass(frozen=True)
class Claim:
    """One attempt's right to write."""

    directory: CheckpointDirectory
    number: int

    @property
    def path(self) -> Path:
        return self.directory.path / f"attempt-{self.number:06d}"

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(step, self.path / f"step-{step:09d}")

    def start_from(self, step: int) -> None:
        """Records where this attempt goes on from. Call it once that state is known to be good."""
        self._check_is_highest()
        write_record(self.path / _START, {"step": step})

    def commit(self, manifest: Manifest) -> None:
        self._check_is_highest()
        manifest.write(self.checkpoint(manifest.step).path)
        flush(self.path)

    def prune(self, keep: int) -> None:
        """Deletes all but the newest `keep` checkpoints, and what earlier attempts left half-written."""
        for checkpoint in self.directory.checkpoints()[:-keep]:
            self._check_is_highest()
            # With a damaged manifest there is no telling which files are ours.
            with contextlib.suppress(CheckpointError):
                checkpoint.delete()
        for number, attempt in self.directory.attempts():
            if number < self.number:
                _remove_unfinished(attempt)

    def _check_is_highest(self) -> None:
        if any(number > self.number for number, _ in self.directory.attempts()):
            raise CheckpointError(
                f"A newer attempt has claimed {self.directory.path}, so this one saves no more. "
                "Give each job its own checkpoint.directory."
            )


def _numbered(folder: Path, prefix: str) -> list[tuple[int, Path]]:
    try:
        matches = [(re.fullmatch(rf"{prefix}-([0-9]+)", path.name), path) for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((int(match[1]), path) for match, path in matches if match)


def _committed(attempt: Path) -> list[Checkpoint]:
    return [Checkpoint(step, path) for step, path in _numbered(attempt, "step") if (path / MANIFEST).exists()]


def _start_of(attempt: Path) -> int | None:
    return read_record(attempt / _START)["step"] if (attempt / _START).exists() else None


def _remove_unfinished(attempt: Path) -> None:
    for arrays in attempt.glob(_UNFINISHED_ARRAYS):
        shutil.rmtree(arrays, ignore_errors=True)
        _remove_if_empty(arrays.parent)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
