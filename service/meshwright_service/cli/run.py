"""`meshwright run`. Its service has a store, token and ports of its own, so it runs beside any other."""

import contextlib
import os
import secrets
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from meshwright.hardware import local_platform
from meshwright.spec import InputError, JobSpec, resolve_resources
from meshwright.spec.accelerators import platform_here
from meshwright.storage import StorageRoot, check_sources, home
from meshwright_client import Client, Job, JobStatus, ServiceError
from meshwright_client.documents import job_document
from meshwright_client.packing import choose_files
from meshwright_service.cli.deliveries import notices_after_the_end, wait_until_delivered
from meshwright_service.cli.signals import on_interrupt
from meshwright_service.cli.terminal import say, tell
from meshwright_service.cli.watch import follow, report_outcome
from meshwright_service.cluster import MOST_CPU_HOSTS, PASSED_VARIABLES, connect
from meshwright_service.dashboard import viewing_key
from meshwright_service.jobs import check_secrets, hosts_of
from meshwright_service.server import Home, Ports, Service
from meshwright_service.store import FIRST_ADMIN, Role, User

_LAST_LOG_LINES = 30


def run(path: Path, overrides: dict[str, Any], force: bool, json_output: bool) -> int:
    document, spec = job_document(path, overrides)
    # Submitting checks these too, but only after Ray has taken seconds to start.
    check_sources(spec)
    check_secrets(spec)
    hosts = hosts_of(spec, User(FIRST_ADMIN, Role.ADMIN))  # The caller is this service's admin.
    choose_files(spec)
    cpu_hosts = _cpu_hosts(spec)
    os.environ[PASSED_VARIABLES] = "*"  # The job is the caller's own.
    token, note = secrets.token_urlsafe(18), tell if json_output else say
    with (
        # Ray prints its warnings on the standard output of the process that joined it.
        contextlib.redirect_stdout(sys.stderr if json_output else sys.stdout),
        tempfile.TemporaryDirectory(prefix="meshwright-run-") as scratch,
        Home(Path(scratch)) as folder,
        Ports("127.0.0.1", 0, 0) as ports,
        connect(folder.store.id, None, cpu_hosts, accelerators=not cpu_hosts) as cluster,
        Service(folder.store, cluster, StorageRoot(home()), ports, token, None, hosts, home()) as service,
        Client(f"grpc://{ports.api_address}", token, reconnect_seconds=0) as client,
    ):
        job = client.submit(document, force=force)
        with on_interrupt(lambda count: _stop(job, now=count > 1 or spec.script is not None)):
            note(f"Dashboard: {ports.dashboard_url}jobs/{job.id}?token={viewing_key(token)}")
            try:
                status = follow(job, json_output)
            except OSError:
                # The terminal or the pipe has gone, but the work is still worth saving.
                job.stop()
                job.wait()
                wait_until_delivered(service.dispatcher)
                raise
            if status.reason_code in ("worker_error", "worker_died", "environment_error"):
                for line in list(job.logs())[-_LAST_LOG_LINES:]:
                    tell(f"[rank {line.rank}] {line.text}")
            if job.checkpoints() and status.reason_code != "bad_input":
                note(_where_to_go_on(status, spec))
            exit_status = report_outcome(status, json_output)
        if spec.tracking or spec.notify:
            wait_until_delivered(service.dispatcher)
            for text in notices_after_the_end(job):
                note(text)
        return exit_status


def _cpu_hosts(spec: JobSpec) -> int:
    """How many CPU hosts the job needs: 0 if it runs on chips. Raises the errors that need no Ray to find."""
    resources, here = spec.resources, local_platform()
    wanted = platform_here(resources)
    if wanted not in ("cpu", here):
        raise InputError(
            f"resources.accelerator: this machine has no {resources.accelerator}. "
            "Use cpu, or submit the job to a cluster that has one."
        )
    if wanted != "cpu":
        return 0
    hosts = resolve_resources(spec).resources.hosts or 1
    if hosts > MOST_CPU_HOSTS:
        raise InputError(
            f"resources.hosts: one machine runs at most {MOST_CPU_HOSTS} cpu hosts, not {hosts}."
        )
    return hosts


def _stop(job: Job, now: bool) -> None:
    with contextlib.suppress(ServiceError, OSError, ValueError):
        job.stop(now=now)
        if not now:
            tell("Saving a checkpoint, if training has begun. Interrupt again to leave without one.")


def _where_to_go_on(status: JobStatus, spec: JobSpec) -> str:
    directory = status.checkpoint_directory
    if status.state == "succeeded":
        return f"Checkpoints: {directory}"
    flag = (
        "" if spec.checkpoint.directory else f" with --set {shlex.quote(f'checkpoint.directory={directory}')}"
    )
    return f"To go on from the newest checkpoint, run the job again{flag}"
