"""The hosts agree on the job and its checkpoint, and the lead claims the checkpoint directory."""

import socket
import time
from collections.abc import Callable, Collection
from typing import Any

import jax

from meshwright.checkpoint.host_agreement import agree, from_lead, on_every_host
from meshwright.data import Splits, fingerprint_of
from meshwright.events import Notice, Report
from meshwright.launch import Assignment
from meshwright.spec import InputError, JobSpec, ResolvedJob
from meshwright.storage import Claim, Start, StorageError, reaching
from meshwright.worker.prepare import check_start, checkpoint_directory, newest_start

# How long NFS may go on showing a folder as it was.
_STALE_SECONDS = 60.0


def agree_on_job(
    spec: JobSpec, splits: Splits | None, start: Start | None
) -> tuple[ResolvedJob, Start | None]:
    """Every host takes the lead's job and checkpoint, and checks that it has the lead's data."""

    def decide(seen: list[Any]) -> list[Any]:
        for host, fingerprint in seen:
            if fingerprint != seen[0][1]:
                raise InputError(
                    f"data.train: host 0 sees {seen[0][1]}, and {host} sees {fingerprint}. "
                    "Use files that are the same on all."
                )
        return [spec.document(), start and start.encode()]

    document, encoded = agree("main", lambda: [_this_host(), fingerprint_of(splits)], decide)
    return ResolvedJob.model_validate(document).with_family(), _decode(encoded, start)


def claim_directory(
    job: ResolvedJob,
    splits: Splits | None,
    start: Start | None,
    assignment: Assignment,
    last_claim: int,
    held: Callable[[], Collection[str]],
    report: Report,
) -> tuple[Claim, Start | None]:
    """Also returns the checkpoint to go on from, since an earlier attempt may have saved one after `start`.

    `last_claim` is the directory's highest claim when this worker started.
    """
    directory = checkpoint_directory(job)

    @reaching("checkpoint.directory")
    def decide() -> list[Any]:
        claim = directory.claim(last_claim, assignment.job, assignment.attempt)
        # Earlier attempts can no longer commit or delete, so what is newest now stays so.
        if (newest := newest_start(job, assignment.from_step)) != start:
            checked = check_start(newest, job, splits)
            if checked.spec.steps != job.steps:  # The next attempt counts the epochs' steps from there.
                raise StorageError(f"checkpoint.directory: another run has just saved in {directory.path}.")
            newest = checked.start
            for note in checked.notes:
                report(Notice(note))
        return [claim.number, claim.token, newest and newest.encode()]

    number, token, encoded = from_lead(decide)
    claim = Claim(directory, number, token, held)

    @reaching("checkpoint.directory")
    def check() -> None:
        deadline = time.monotonic() + min(_STALE_SECONDS, job.checkpoint.retry_seconds)
        while jax.process_index() and not claim.is_visible():
            if time.monotonic() > deadline:
                raise InputError(
                    f"checkpoint.directory: {_this_host()} does not see what host 0 writes in "
                    f"{directory.path}. Use a shared file system, gs:// or s3://."
                )
            time.sleep(0.2)

    on_every_host(check)
    return claim, _decode(encoded, start)


def _decode(encoded: list[Any] | None, own: Start | None) -> Start | None:
    """Returns `own` if it is the same, since its manifest has been read."""
    start = Start.decode(encoded) if encoded else None
    return own if start == own else start


def _this_host() -> str:
    return f"host {jax.process_index()} ({socket.gethostname()})"
