"""A job's checkpoint directory: who may write in it, which checkpoints count, and which may go.

attempt-000002/            written by the attempt that claimed this number, and by no other
    claim                  made once, by whoever came first
    start-000000200        the step that it went on from. It is in the name, where no damage reaches it
    from-000001            the attempt that had saved that step
    keep-000001000         the multiples of this step that it or an earlier attempt saved stay for good
    saved                  it has committed a checkpoint
    base-5d41402abc4b/     LoRA's frozen arrays, which this and later attempts' checkpoints name
    step-000000250/
        arrays/            Orbax's files
        manifest.json      written last: without it there is no checkpoint
tensorboard/               the logged steps
"""

import contextlib
import itertools
import math
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from meshwright.schema.errors import one_of
from meshwright.spec import InputError
from meshwright.storage.best import best_steps, scores_of
from meshwright.storage.checkpoint import Checkpoint
from meshwright.storage.errors import CheckpointError, DamageError, StorageError
from meshwright.storage.event_files import delete_event_files
from meshwright.storage.locations import Location, locate
from meshwright.storage.manifest import MANIFEST, Manifest
from meshwright.storage.threads import in_parallel

_CLAIM = "claim"
_SAVED = "saved"
_MARKS = ("start", "from", "keep")
_BASE = re.compile(r"base-[0-9a-f]+")
EVERY_CHECKPOINT = "."
"""In `Claim.held`, this stands for all of the directory's checkpoints."""


class CheckpointDirectory:
    """A job's checkpoints, across its attempts. Methods raise `OSError` if the files cannot be reached."""

    def __init__(self, path: str | os.PathLike[str] | Location) -> None:
        self.path = locate(path)

    def saves(self) -> Iterator[Checkpoint]:
        """Each save that the present run began, committed or not, newest first.

        An attempt that went on from step N sets aside what earlier attempts saved past N, even if they
        save it later. Those stay on the disk, and can be asked for by their step.
        """
        for attempt, names, ceiling in self._lineage():
            yield from (save for save in reversed(_saves(attempt, names)) if save.step <= ceiling)

    def every_save(self) -> list[Checkpoint]:
        """All saves in the order in which they began, including uncommitted ones and those set aside."""
        return [save for _, attempt in self.attempts() for save in _saves(attempt, attempt.names())]

    def every_checkpoint(self) -> list[Checkpoint]:
        """All committed checkpoints in the order in which they were saved, including those set aside."""
        return _committed(self.every_save())

    def unused_bases(
        self, attempts: Iterable[Location], in_use: Checkpoint | None = None
    ) -> list[Checkpoint]:
        """The bases of those attempts, whole or not, that no checkpoint names, less the one `in_use`."""
        bases = [
            Checkpoint(0, each / name) for each in attempts for name in each.names() if _BASE.fullmatch(name)
        ]
        bases = [base for base in bases if base != in_use]
        for checkpoint in reversed(self.every_checkpoint()) if bases else ():
            try:
                record = checkpoint.manifest().base
            except CheckpointError:  # It may name any whole one, and a good copy of it may be brought back.
                bases = [base for base in bases if not base.is_committed()]
                continue
            if record:
                named = (record.path, f"{checkpoint.path.parent.name}/{record.path.rpartition('/')[2]}")
                bases = [base for base in bases if base.name not in named]
        return bases

    def fork_step(self, checkpoint: Checkpoint) -> int:
        """The last step that the present run shares with the run that led to `checkpoint`."""
        present = {attempt: ceiling for attempt, _, ceiling in self._lineage()}
        for attempt, _, ceiling in self._lineage(_attempt_number(checkpoint)):
            if attempt in present:
                return int(min(present[attempt], ceiling, checkpoint.step))
        return 0

    def checkpoints(self) -> list[Checkpoint]:
        """The committed checkpoints of the present run, oldest first."""
        found = {save.step: save for save in _committed(list(self.saves())[::-1])}
        return [found[step] for step in sorted(found)]

    def starting_point(self, step: int | None = None) -> Checkpoint | None:
        """The newest checkpoint, or the one at `step` even if it was set aside.

        It returns None only if no work was ever saved here.
        """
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
            by_step = {checkpoint.step: checkpoint for checkpoint in self.every_checkpoint()}
            if step in by_step:
                return by_step[step]
            choices = f"Use {one_of(sorted(by_step))}." if by_step else "It has none."
            raise InputError(f"step: {self.path} has no checkpoint at step {step}. {choices}")
        for _, attempt in self.attempts():
            names = attempt.names()
            if _SAVED in names or any(start for start, _ in _numbered(names, "start")):
                raise CheckpointError(
                    f"{self.path} held checkpoints, but none is whole now. Bring one back, or use another "
                    "checkpoint.directory to start from step 0."
                )
        return None

    def best_step(self) -> int:
        """The step of the present run's checkpoint with the lowest evaluation loss."""
        checkpoints = self.checkpoints()
        if best := best_steps(scores_of(checkpoints), 1):
            return best[0]
        steps = [checkpoint.step for checkpoint in checkpoints]
        raise InputError(
            f"step: no checkpoint in {self.path} was evaluated, so none is the best. "
            + (f"Use {one_of(steps)}, or train" if steps else "Train")
            + " with held-out data, training.eval_every_steps and checkpoint.keep_best."
        )

    def claim(self, after: int | None = None, job: str = "", attempt: int = 0) -> "Claim":
        """Takes the next attempt number, which ends every earlier attempt's right to commit or delete.

        A slow worker may have been replaced, and must not shut out its successor. So this raises if it finds
        a number above `after`, the highest when the worker started, or a later `attempt` of the same `job`.
        """
        token = f"{job} {attempt} {uuid.uuid4().hex}"
        while True:
            highest = self.highest()
            holder, its_attempt = self._claimant(highest) if job else (None, 0)
            if (after is not None and highest > after) or (holder == job and its_attempt > attempt):
                raise StorageError(
                    f"checkpoint.directory: another attempt claimed {self.path} while this one was starting."
                )
            claim = Claim(self, highest + 1, token)
            # A bucket's client repeats a request whose answer it lost, and then meets its own file.
            with contextlib.suppress(FileExistsError):
                (claim.path / _CLAIM).create(token)
            if claim.is_visible():
                return claim

    def attempts_of(self, job: str) -> list[tuple[int, Location]]:
        """The job's attempts, and all those before its last one that saved, whose run the job continued."""
        attempts = self.attempts()
        own = {number: attempt for number, attempt in attempts if self._claimant(number)[0] == job}
        last = max((number for number, attempt in own.items() if _SAVED in attempt.names()), default=0)
        return [(number, attempt) for number, attempt in attempts if number in own or number < last]

    def delete(self, job: str = "") -> int:
        """Removes what Meshwright wrote for `attempts_of` the job. Returns how many checkpoints that was."""
        count = 0
        for number, attempt in (attempts := self.attempts_of(job)):
            for save in _saves(attempt, attempt.names()):
                count += save.is_committed()
                save.delete()
            delete_event_files(self.path, number)
        # A job that went on in this directory may still need a base. It goes with that job's checkpoints.
        for base in self.unused_bases(attempt for _, attempt in attempts):
            base.delete()
        # The claims say whose the files are, so they go last, and a deletion that broke off can be repeated.
        for _, attempt in attempts:
            names = attempt.names()
            attempt.remove([*(name for mark in _MARKS for _, name in _numbered(names, mark)), _SAVED, _CLAIM])
            attempt.remove_empty_folders()
        if attempts and not self.path.names():
            self.path.remove_empty_folders()
        return count

    def attempts(self) -> list[tuple[int, Location]]:
        return [(number, self.path / name) for number, name in _numbered(self.path.names(), "attempt")]

    def highest(self) -> int:
        """The number of the last claim, or 0."""
        return max((number for number, _ in self.attempts()), default=0)

    def _lineage(self, last: float = math.inf) -> Iterator[tuple[Location, list[str], float]]:
        """The attempts that led to attempt `last`, newest first, each with its names and its last step."""
        ceiling = math.inf
        for number, attempt in reversed(self.attempts()):
            if number <= last:
                yield attempt, (names := attempt.names()), ceiling
                for start, _ in _numbered(names, "start"):
                    ceiling = min(ceiling, start)
                    last = min([last, *(parent for parent, _ in _numbered(names, "from"))])

    def _claimant(self, number: int) -> tuple[str | None, int]:
        """The job that made a claim and its attempt. A run without a service has an empty id."""
        with contextlib.suppress(FileNotFoundError):
            token = (Claim(self, number, "").path / _CLAIM).read_bytes().decode(errors="replace")
            if match := re.fullmatch(r"(.*) ([0-9]+) [0-9a-f]+", token):
                return match[1], int(match[2])
        return None, 0


@dataclass(frozen=True)
class Claim:
    """An attempt's right to write checkpoints, which lasts until a later attempt claims the directory."""

    directory: CheckpointDirectory
    number: int
    token: str
    held: Callable[[], Collection[str]] = tuple
    """The checkpoints that other jobs are about to start from, by their paths in the directory.

    A step's name alone, such as `step-000000250`, stands for that step in any attempt.
    """

    @property
    def path(self) -> Location:
        return self.directory.path / f"attempt-{self.number:06d}"

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(step, self.path / f"step-{step:09d}")

    def base(self, digits: str) -> Checkpoint:
        return Checkpoint(0, self.path / f"base-{digits}")

    def is_visible(self) -> bool:
        """Whether this host sees the claim itself, and not another folder of the same name."""
        self.directory.attempts()  # Listing makes a network file system forget that a name was missing.
        return self.exists() and (self.path / _CLAIM).read_bytes() == self.token.encode()

    def exists(self) -> bool:
        return _CLAIM in self.path.names()

    def start_from(self, checkpoint: Checkpoint | None) -> None:
        """Records the checkpoint that this attempt resumes from. Call it once that is known to be good."""
        self._check_is_highest()
        if checkpoint:
            (self.path / f"from-{_attempt_number(checkpoint):06d}").write_whole("")
        (self.path / f"start-{checkpoint.step if checkpoint else 0:09d}").write_whole("")

    def commit(self, manifest: Manifest) -> None:
        self._check_is_highest()
        manifest.write(self.checkpoint(manifest.step).path)
        if _SAVED not in self.path.names():
            (self.path / _SAVED).write_whole("")

    def commit_base(self, base: Checkpoint, manifest: Manifest) -> None:
        self._check_is_highest()
        manifest.write(base.path)

    def prune(self, keep: int, keep_every_steps: int | None = None, best: Collection[int] = ()) -> list[int]:
        """Deletes all but the newest `keep`, the `best` steps, those kept for good and those held.

        Returns the steps left. Call it just after a commit, so that the newest is known to be good.
        """
        if keep_every_steps and (mark := f"keep-{keep_every_steps:09d}") not in self.path.names():
            (self.path / mark).write_whole("")
        intervals = [
            (number, interval)
            for number, attempt in self.directory.attempts()
            for interval, _ in _numbered(attempt.names(), "keep")
        ]
        checkpoints, deleted = self.directory.checkpoints(), set()
        for checkpoint in checkpoints[:-keep]:
            if not (
                checkpoint.step in best
                or _is_kept_for_good(checkpoint, intervals)
                or self._is_held(checkpoint)
            ):
                self._check_is_highest()
                checkpoint.delete()
                deleted.add(checkpoint.step)
        return [checkpoint.step for checkpoint in checkpoints if checkpoint.step not in deleted]

    def remove_unfinished(self, base: Checkpoint | None = None) -> None:
        """Deletes the uncommitted saves of this and earlier attempts, and the bases that no checkpoint names.

        `base` stays, for this attempt's next save. No host of this attempt may be writing.
        """
        attempts = [attempt for number, attempt in self.directory.attempts() if number <= self.number]
        for attempt in attempts:
            for save in _saves(attempt, attempt.names()):
                if not save.is_committed():
                    self._check_is_highest()
                    save.delete()
        for unused in self.directory.unused_bases(attempts, base):
            self._check_is_highest()
            unused.delete()

    def _is_held(self, checkpoint: Checkpoint) -> bool:
        return not {checkpoint.name, checkpoint.path.name, EVERY_CHECKPOINT}.isdisjoint(self.held())

    def _check_is_highest(self) -> None:
        if self.directory.highest() > self.number:
            raise CheckpointError(
                f"A newer attempt has claimed {self.directory.path}, so this one saves no more. "
                "Give each job its own checkpoint.directory."
            )


def _is_kept_for_good(checkpoint: Checkpoint, intervals: Iterable[tuple[int, int]]) -> bool:
    """Whether `keep_every_steps` keeps it, as set at its save or later. `intervals` is (attempt, steps)."""
    number = _attempt_number(checkpoint)
    if any(attempt >= number and checkpoint.step % interval == 0 for attempt, interval in intervals):
        return True
    try:
        interval = checkpoint.manifest().spec.get("checkpoint", {}).get("keep_every_steps")
    except CheckpointError as error:  # One of a newer format may be kept by a rule that is not known here.
        return not isinstance(error, DamageError)
    return bool(interval) and checkpoint.step % interval == 0


def _attempt_number(checkpoint: Checkpoint) -> int:
    return int(checkpoint.path.parent.name.removeprefix("attempt-"))


def _committed(saves: list[Checkpoint]) -> list[Checkpoint]:
    return list(itertools.compress(saves, in_parallel(Checkpoint.is_committed, saves)))


def _numbered(names: Iterable[str], prefix: str) -> list[tuple[int, str]]:
    matches = (re.fullmatch(rf"{prefix}-([0-9]+)", name) for name in names)
    return sorted((int(match[1]), match[0]) for match in matches if match)


def _saves(attempt: Location, names: Iterable[str]) -> list[Checkpoint]:
    return [Checkpoint(step, attempt / name) for step, name in _numbered(names, "step")]
