"""The job that is disturbed, and ways to follow it."""

import contextlib
from typing import Any

import psutil

from benchmarks.chaos.site import Site, wait_for
from meshwright_client import Job, JobStatus, ServiceError

SAVE_EVERY = 15


def two_host_job(steps: int, **resources: int) -> dict[str, Any]:
    return {
        "model": {"layers": 2, "width": 64, "heads": 2},
        "data": {"train": "builtin:python-docs", "sequence_length": 128},
        "training": {"steps": steps, "batch_size": 8, "log_every_steps": 1, "precision": "f32"},
        "optimizer": {"learning_rate": 1e-3, "decay_steps": 10_000},
        "parallelism": {"mesh": {"fsdp": 2}},
        "resources": {"accelerator": "cpu", "hosts": 2, "devices_per_host": 1, **resources},
        "checkpoint": {"every_steps": SAVE_EVERY},
        "recovery": {"step_timeout_seconds": 10, "start_timeout_seconds": 120},
    }


def wait_until_running(job: Job, after_attempt: int = 0, past_step: int = 0, hosts: int = 2) -> JobStatus:
    """Or until it has ended."""

    def look() -> JobStatus | None:
        try:
            status = job.status()
        except ServiceError:  # The service is starting again.
            return None
        is_there = (
            status.attempt > after_attempt and status.step >= past_step and len(status.workers) == hosts
        )
        return status if status.ended or (status.state == "running" and is_there) else None

    try:
        return wait_for(look, f"job {job.id} to run past step {past_step} after attempt {after_attempt}")
    except TimeoutError as error:
        with contextlib.suppress(ServiceError):
            error.add_note(str(job.status()))
        raise


def workers_of(status: JobStatus) -> list[psutil.Process]:
    return [psutil.Process(worker.pid) for worker in status.workers]


def losses_at_the_end(job: Job) -> list[float]:
    status = job.wait(900)
    assert status.state in ("succeeded", "stopped"), f"Job {job.id} {status.state}: {status.reason}"
    rows = list(job.metrics())
    steps, wanted = [row.step for row in rows], list(range(1, status.step + 1))
    assert steps == wanted, f"There is not one row for each step. Missing: {sorted({*wanted} - {*steps})}."
    return [row.loss for row in rows]


def undisturbed_losses(site: Site, steps: int) -> list[float]:
    job = site.client.submit(two_host_job(steps) | {"recovery": {"max_retries": 0}})
    return losses_at_the_end(job)
