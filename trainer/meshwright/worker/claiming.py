"""The lead claims the checkpoint directory and makes every open choice, for all hosts."""

import socket
import time
from collections.abc import Callable, Collection
from typing import Any

import jax

from meshwright.checkpoint.agreement import from_lead, on_every_host
from meshwright.data import Splits, fingerprint_of
from meshwright.events import Notice, Report
from meshwright.launch import Assignment
from meshwright.spec import InputError, JobSpec
from meshwright.storage import Claim, Start, reaching
from meshwright.worker.prepare import checkpoint_directory, prepare

# How long NFS may go on showing a folder as it was.
_STALE_SECONDS = 60.0


def agree_on_start(
    spec: JobSpec,
    splits: Splits | None,
    assignment: Assignment,
    last_claim: int,
    held: Callable[[], Collection[str]],
    report: Report,
) -> tuple[JobSpec, Claim, Start | None]:
    """`last_claim` is the directory's highest when this worker started."""
    directory = checkpoint_directory(spec)

    @reaching("checkpoint.directory")
    def decide() -> list[Any]:
        claim = directory.claim(last_claim, assignment.job, assignment.attempt)
        # Earlier attempts can no longer commit or delete, so what is newest now stays so.
        chosen = prepare(spec, splits, assignment.from_step)
        for note in [] if assignment.is_prepared else chosen.notes:
            report(Notice(note))
        start = chosen.start and chosen.start.encode()
        return [chosen.spec.document(), claim.number, claim.token, start, fingerprint_of(splits)]

    document, number, token, start, fingerprint = from_lead(decide)
    claim = Claim(directory, number, token, held)

    @reaching("checkpoint.directory")
    def check() -> None:
        host = f"host {jax.process_index()} ({socket.gethostname()})"
        if fingerprint != fingerprint_of(splits):
            raise InputError(
                f"data.train: host 0 sees {fingerprint}, and {host} sees {fingerprint_of(splits)}. "
                "Use files that are the same on all."
            )
        deadline = time.monotonic() + min(_STALE_SECONDS, spec.checkpoint.retry_seconds)
        while jax.process_index() and not claim.is_visible():
            if time.monotonic() > deadline:
                raise InputError(
                    f"checkpoint.directory: {host} does not see what host 0 writes in {directory.path}. "
                    "Use a shared file system, gs:// or s3://."
                )
            time.sleep(0.2)

    on_every_host(check)
    return JobSpec.model_validate(document), claim, start and Start.decode(start)
