"""A job's checkpoints: from its directory where the service can see that, and else from its workers.

A service that has a relay runs these functions there, so that it opens no path that a job names.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from meshwright.schema.errors import one_of
from meshwright.spec import InputError
from meshwright.spec.urls import is_url
from meshwright.storage import (
    Checkpoint,
    CheckpointDirectory,
    CheckpointError,
    DamageError,
    StorageError,
    locate,
)
from meshwright.storage.clients import SETTING_PREFIXES
from meshwright_service.jobs.errors import Conflict
from meshwright_service.store import Job, StoredCheckpoint


@dataclass(frozen=True)
class JobFiles:
    id: str
    attempt: int
    directory: str
    """Empty for a script."""
    has_bucket_settings: bool
    reported: list[StoredCheckpoint]
    """What the workers said that they keep."""
    shares_files: bool
    """Whether the workers are known to have this process's file system."""

    @classmethod
    def of(cls, job: Job, reported: list[StoredCheckpoint], shares_files: bool) -> "JobFiles":
        has_settings = any(name.startswith(SETTING_PREFIXES) for name in job.spec["environment"]["variables"])
        return cls(job.id, job.attempt, job.checkpoint_directory, has_settings, reported, shares_files)


def list_checkpoints(verify: bool, job: JobFiles) -> list[StoredCheckpoint]:
    """Oldest first."""
    if (directory := _visible(job)) is None:
        if verify and job.reported:
            raise Conflict(
                f"The service cannot see {job.directory}, so it cannot verify the checkpoints. "
                "Workers still verify each one that they restore."
            )
        return job.reported

    @functools.cache
    def damage_in(base: Checkpoint) -> str:
        """Many checkpoints share a base, which is read once for all of them."""
        try:
            base.verify()
        except DamageError as error:
            return str(error)
        return ""

    found = []
    for checkpoint in directory.checkpoints():
        size, damage = 0, ""
        try:
            size = checkpoint.manifest().bytes
            base = checkpoint.base()
            if verify:
                checkpoint.verify(with_base=False)
                damage = damage_in(base) if base else ""
        except DamageError as error:
            if not checkpoint.is_committed():
                continue  # Retention has just removed it.
            damage = str(error)
        found.append(StoredCheckpoint(checkpoint.step, str(checkpoint.path), size, damage))
    return found


def real_directory(directory: str) -> str:
    """One spelling for all the ways to name it."""
    return str(locate(directory)) if is_url(directory) else os.path.realpath(directory)


def starting_step(step: int | None, job: JobFiles) -> int:
    """That which a resume goes on from, or 0. Refuses one that would lose saved work, or find no `step`."""
    if (directory := _visible(job)) is not None:
        found = directory.starting_point(step)
        if job.reported and not found:
            raise Conflict(
                f"The checkpoints of job {job.id} are no longer in {directory.path}. "
                "Bring them back, or submit a new job to start from step 0."
            )
        return found.step if found else 0
    steps = [checkpoint.step for checkpoint in job.reported]
    # A job knows nothing of what others left in its directory, or of what a later attempt has set aside.
    if step is not None and steps and step not in steps and job.attempt == 1:
        raise InputError(f"step: job {job.id} has no checkpoint at step {step}. Use {one_of(steps)}.")
    return max(steps, default=0) if step is None else step


def owns_checkpoints(job: JobFiles) -> bool:
    """Whether deleting its files would take a checkpoint."""
    if (directory := _visible(job)) is None:
        return bool(job.reported)
    own = {attempt for _, attempt in directory.attempts_of(job.id)}
    return any(checkpoint.path.parent in own for checkpoint in directory.every_checkpoint())


def delete_checkpoints(job: JobFiles) -> int:
    """Returns how many there were."""
    if (directory := _visible(job)) is not None:
        return directory.delete(job.id)
    if job.reported:
        raise Conflict(
            f"The service cannot see {job.directory}. "
            "Remove it from a host that can, and delete the job without --checkpoints."
        )
    return 0


ON_DISK: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (list_checkpoints, real_directory, starting_step, owns_checkpoints, delete_checkpoints)
}


@contextlib.contextmanager
def as_conflict() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, StorageError) as error:
        raise Conflict(str(error)) from None
    except OSError as error:
        raise Conflict(f"checkpoint.directory: cannot use {error.filename}: {error.strerror}.") from None


def _visible(job: JobFiles) -> CheckpointDirectory | None:
    if not job.directory:
        return None
    directory = CheckpointDirectory(job.directory)
    if is_url(job.directory):
        # With settings of its own, the job may mean another store than the service would ask.
        if job.has_bucket_settings:
            return None
        try:
            return directory if directory.attempts() else None
        except (OSError, InputError):  # It is down, or the service lacks credentials or the client.
            return None
    try:
        return directory if job.shares_files or directory.attempts() else None
    except PermissionError:
        return None
