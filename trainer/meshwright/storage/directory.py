"""A job's checkpoint directory: who may write in it, which checkpoints count, and which may go.

attempt-000002/            written by the attempt that claimed this number, and by no other
    claim                  made once, by whoever came first
    start-000000200        the step that it went on from. It is in the name, where no damage reaches it
    saved                  it has committed a checkpoint
    step-000000250/
        arrays/            Orbax's files
        manifest.json      written last: without it there is no checkpoint
tensorboard/               the logged steps
"""

import contextlib
import math
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from meshwright.spec import InputError
from meshwright.spec.errors import one_of
from meshwright.storage.checkpoint import Checkpoint
from meshwright.storage.errors import CheckpointError, StorageError
from meshwright.storage.event_files import delete_event_files
from meshwright.storage.locations import Location, locate
from meshwright.storage.manifest import MANIFEST, Manifest
from meshwright.storage.threads import in_parallel

_CLAIM = "claim"
_SAVED = "saved"


class CheckpointDirectory:
    """Its methods raise `OSError` where the files cannot be reached."""

    def __init__(self, path: str | os.PathLike[str] | Location) -> None:
        self.path = locate(path)

    def saves(self) -> Iterator[Checkpoint]:
        """Each save that the present run began, committed or not, newest first.

        An attempt that went on from step N sets aside what earlier attempts saved past N, even if they
        save it later. Those stay on the disk.
        """
        ceiling = math.inf
        for _, attempt in reversed(self.attempts()):
            names = attempt.names()
            yield from (save for save in reversed(_saves(attempt, names)) if save.step <= ceiling)
            ceiling = min([ceiling, *(step for step, _ in _numbered(names, "start"))])

    def checkpoints(self) -> list[Checkpoint]:
        """The committed checkpoints of the present run, oldest first."""
        saves = list(self.saves())[::-1]
        committed = in_parallel(Checkpoint.is_committed, saves)
        found = {save.step: save for save, is_committed in zip(saves, committed, strict=True) if is_committed}
        return [found[step] for step in sorted(found)]

    def starting_point(self, step: int | None = None) -> Checkpoint | None:
        """The checkpoint at `step`, or the newest. None only where no work was ever saved."""
        names = self.path.names()
        if MANIFEST in names or _numbered(names, "start") or _numbered(names, "step"):
            raise InputError(
                f"checkpoint.directory: {self.path} is only a part of a job's directory. Use the folder that "
                "holds attempt-NNNNNN, or give a checkpoint's own folder as checkpoint.start_from.path."
            )
        for save in self.saves():
            if step in (None, save.step) and save.is_committed():
                return save
        if step is not None:
            steps = [checkpoint.step for checkpoint in self.checkpoints()]
            choices = f"Use {one_of(steps)}." if steps else "It has none."
            raise InputError(f"step: {self.path} has no checkpoint at step {step}. {choices}")
        for _, attempt in self.attempts():
            names = attempt.names()
            if _SAVED in names or any(start for start, _ in _numbered(names, "start")):
                raise CheckpointError(
                    f"{self.path} held checkpoints, but none is whole now. Bring one back, or use another "
                    "checkpoint.directory to start from step 0."
                )
        return None

    def claim(self, after: int | None = None, job: str = "", attempt: int = 0) -> "Claim":
        """Takes the next attempt number, which ends every earlier attempt's right to commit or delete.

        A worker that was slow may have been replaced, and must not shut out its successor. It knows so by a
        number above `after`, the highest when it started, or by a claim of a later `attempt` of its `job`.
        """
        token = f"{job} {attempt} {uuid.uuid4().hex}"
        while True:
            highest = self.highest()
            if (after is not None and highest > after) or (job and self._attempt_of(job, highest) > attempt):
                raise StorageError(
                    f"checkpoint.directory: another attempt claimed {self.path} while this one was starting."
                )
            claim = Claim(self, highest + 1, token)
            # A bucket's client repeats a request whose answer it lost, and then meets its own file.
            with contextlib.suppress(FileExistsError):
                (claim.path / _CLAIM).create(token)
            if claim.is_visible():
                return claim

    def delete(self) -> None:
        """Removes all that Meshwright wrote here, set-aside checkpoints too, and nothing else."""
        for _, attempt in self.attempts():
            names = attempt.names()
            for save in _saves(attempt, names):
                save.delete()
            attempt.remove([_CLAIM, _SAVED, *(name for _, name in _numbered(names, "start"))])
            attempt.remove_empty_folders()
        delete_event_files(self.path)
        if not self.path.names():
            self.path.remove_empty_folders()

    def attempts(self) -> list[tuple[int, Location]]:
        return [(number, self.path / name) for number, name in _numbered(self.path.names(), "attempt")]

    def highest(self) -> int:
        """The number of the last claim, or 0."""
        return max((number for number, _ in self.attempts()), default=0)

    def _attempt_of(self, job: str, number: int) -> int:
        """Which of the job's attempts made a claim, or 0 if none did."""
        with contextlib.suppress(FileNotFoundError):
            token = (Claim(self, number, "").path / _CLAIM).read_bytes().decode(errors="replace")
            if match := re.fullmatch(rf"{re.escape(job)} ([0-9]+) [0-9a-f]+", token):
                return int(match[1])
        return 0


@dataclass(frozen=True)
class Claim:
    """One attempt's right to write."""

    directory: CheckpointDirectory
    number: int
    token: str

    @property
    def path(self) -> Location:
        return self.directory.path / f"attempt-{self.number:06d}"

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(step, self.path / f"step-{step:09d}")

    def is_visible(self) -> bool:
        """Whether this host sees the claim itself, and not another folder of the same name."""
        self.directory.attempts()  # Listing makes a network file system forget that a name was missing.
        return self.exists() and (self.path / _CLAIM).read_bytes() == self.token.encode()

    def exists(self) -> bool:
        return _CLAIM in self.path.names()

    def start_from(self, step: int) -> None:
        """Records where this attempt goes on from. Call it once that state is known to be good."""
        self._check_is_highest()
        (self.path / f"start-{step:09d}").write_whole("")

    def commit(self, manifest: Manifest) -> None:
        self._check_is_highest()
        manifest.write(self.checkpoint(manifest.step).path)
        if _SAVED not in self.path.names():
            (self.path / _SAVED).write_whole("")

    def prune(self, keep: int, keep_every_steps: int | None = None) -> list[int]:
        """Deletes all but the newest `keep` and the multiples of `keep_every_steps`. Returns the steps left.

        Call it just after a commit, so that the newest is known to be good.
        """
        checkpoints = self.directory.checkpoints()
        old = [each for each in checkpoints[:-keep] if not keep_every_steps or each.step % keep_every_steps]
        for checkpoint in old:
            self._check_is_highest()
            checkpoint.delete()
        return [checkpoint.step for checkpoint in checkpoints if checkpoint not in old]

    def remove_unfinished(self) -> None:
        """Of this attempt and earlier ones. None of this attempt's hosts may be writing."""
        for number, attempt in self.directory.attempts():
            for save in _saves(attempt, attempt.names()) if number <= self.number else ():
                if not save.is_committed():
                    self._check_is_highest()
                    save.delete()

    def _check_is_highest(self) -> None:
        if self.directory.highest() > self.number:
            raise CheckpointError(
                f"A newer attempt has claimed {self.directory.path}, so this one saves no more. "
                "Give each job its own checkpoint.directory."
            )


def _numbered(names: Iterable[str], prefix: str) -> list[tuple[int, str]]:
    matches = (re.fullmatch(rf"{prefix}-([0-9]+)", name) for name in names)
    return sorted((int(match[1]), match[0]) for match in matches if match)


def _saves(attempt: Location, names: Iterable[str]) -> list[Checkpoint]:
    return [Checkpoint(step, attempt / name) for step, name in _numbered(names, "step")]
