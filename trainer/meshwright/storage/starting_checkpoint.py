"""Which checkpoint to go on from, and which to try next if it proves damaged."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from meshwright.spec import InputError
from meshwright.storage.checkpoint import Checkpoint
from meshwright.storage.directory import CheckpointDirectory
from meshwright.storage.errors import CheckpointError, DamageError
from meshwright.storage.locations import Location, locate
from meshwright.storage.manifest import MANIFEST, Manifest


@dataclass(frozen=True)
class Start:
    """A checkpoint whose manifest is whole. Its other files are checked as they are restored."""

    checkpoint: Checkpoint
    directory: Location | None
    """The job's directory, which holds earlier checkpoints. None if the user asked for this very one."""
    warnings: tuple[str, ...] = ()
    """A sentence for each newer checkpoint that was passed over."""
    is_borrowed: bool = False
    """Whether it belongs to another run."""
    weights_only: bool = False
    fork_step: int | None = None
    """For a checkpoint that was asked for by its step: the last step that it shares with the present run."""

    @property
    def step(self) -> int:
        """How many steps this run counts as done."""
        return 0 if self.weights_only else self.checkpoint.step

    def before(self, damage: DamageError) -> "Start":
        """The next older checkpoint to try. Raises `CheckpointError` if there is none."""
        if self.directory is None:
            raise CheckpointError(f"{damage} Use another checkpoint.")
        found = _newest_whole(CheckpointDirectory(self.directory), self.checkpoint, [str(damage)])
        return dataclasses.replace(found, is_borrowed=self.is_borrowed, weights_only=self.weights_only)

    def encode(self) -> list[Any]:
        """Converts it to JSON's types, so that the lead can send it to the other hosts."""
        places = [self.checkpoint.step, str(self.checkpoint.path), self.directory and str(self.directory)]
        return [*places, self.warnings, self.is_borrowed, self.weights_only, self.fork_step]

    @classmethod
    def decode(cls, values: list[Any]) -> "Start":
        step, path, directory, warnings, *flags = values
        return cls(Checkpoint(step, locate(path)), directory and locate(directory), tuple(warnings), *flags)


def start_in(directory: CheckpointDirectory, step: int | None = None) -> Start | None:
    """The checkpoint at `step`, or the newest. None only where no work was ever saved."""
    if (checkpoint := directory.starting_point(step)) is None:
        return None
    if step is None:
        return _newest_whole(directory, None, [])
    checkpoint.manifest()
    return Start(checkpoint, None, fork_step=directory.fork_step(checkpoint))


def start_at(path: Location, step: int | Literal["best"] | None = None) -> Start | None:
    """The checkpoint at `path`, or a job's directory's newest or that of `step`. None if it is neither.

    The message of an `InputError` about `step` begins with `step:`.
    """
    if MANIFEST in path.names():
        if (manifest := Manifest.read(path)).is_base:
            raise InputError(
                f"{path} is a base, which holds only a run's frozen weights. Use a step-NNNNNNNNN folder, or "
                "the job's directory."
            )
        if step not in (None, manifest.step):
            raise InputError(
                f"step: {path} is the one checkpoint of step {manifest.step}. Leave it out, or give the "
                "job's directory."
            )
        return Start(Checkpoint(manifest.step, path), None)
    if not (directory := CheckpointDirectory(path)).attempts():
        return None
    return start_in(directory, directory.best_step() if step == "best" else step)


def _newest_whole(directory: CheckpointDirectory, damaged: Checkpoint | None, problems: list[str]) -> Start:
    for save in directory.saves():
        if damaged and save.step >= damaged.step:
            continue
        if not save.is_committed():
            problems.append(f"{save.path} is only half written.")
            continue
        try:
            save.manifest()
        except DamageError as damage:
            problems.append(str(damage))
        else:
            return Start(save, directory.path, tuple(f"{problem} It is set aside." for problem in problems))
    raise CheckpointError(
        f"No checkpoint in {directory.path} is whole, and none was changed. {problems[-1]} "
        "Bring one back, or use another directory."
    )
