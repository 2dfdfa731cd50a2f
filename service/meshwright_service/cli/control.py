"""The commands that start, follow and end jobs on a service. Those that return an int give an exit status."""

import shlex
from pathlib import Path
from typing import Any

from meshwright_client import Client, Job
from meshwright_service.cli.steps import step_named
from meshwright_service.cli.terminal import say, say_json, tell
from meshwright_service.cli.views import say_status_json
from meshwright_service.cli.watch import follow, report_end, report_outcome


def submit(
    path: Path,
    overrides: dict[str, Any],
    force: bool,
    request_id: str | None,
    following: bool,
    json_output: bool,
) -> int:
    with Client(notify=tell) as client:
        job = client.submit(path, overrides, request_id=request_id, force=force)
        if json_output:
            say_status_json(job.status(reconnect=True))
        else:
            say(job.id)
        for other in job.displaces:
            tell(f"Once it is prepared, it would displace job {other.id} ({other.name}) of {other.owner}.")
        return _watch(job, json_output) if following else 0


def watch(job_id: str, json_output: bool) -> int:
    with Client(notify=tell) as client:
        return _watch(client.job(job_id), json_output)


def stop(job_id: str, now: bool, json_output: bool) -> int:
    with Client(notify=tell) as client:
        job = client.job(job_id)
        before = job.status()
        job.stop(now=now)
        status = job.wait()
    # A resume that is stopped before it starts leaves the job as it was.
    is_undone = before.state not in ("running", "stopping") and status.state != "stopped"
    if json_output:
        say_status_json(status)
    elif before.ended:
        say(f"Job {status.id} had already {status.state}.")
    elif is_undone:
        say(f"Job {status.id} did not start again, and has {status.state}.")
    if before.ended or is_undone:
        return 0
    return min(report_end(status, json_output), 1)


def resume(job_id: str, step: str | None, overrides: dict[str, Any], force: bool, json_output: bool) -> None:
    first = step_named(step)
    with Client() as client:
        resumed = client.job(job_id).resume(overrides, step=first, force=force)
    for note in resumed.notes:
        tell(note)
    if json_output:
        say_status_json(resumed.status)
    else:
        say(f"Job {job_id} is {resumed.status.state}. Follow it with `meshwright watch {job_id}`.")


def delete(job_id: str, checkpoints: bool, json_output: bool) -> None:
    with Client() as client:
        job = client.job(job_id)
        directory = job.status().checkpoint_directory
        count = job.delete(checkpoints=checkpoints)
    if json_output:
        say_json({"id": job_id, "checkpoint_directory": directory, "checkpoints_deleted": count > 0})
    elif directory is None:
        say(f"Deleted job {job_id}.")
    elif count:
        say(f"Deleted job {job_id} and its checkpoints.")
    elif checkpoints:
        say(f"Deleted job {job_id}. It had no checkpoint of its own, so none was deleted in {directory}")
    else:
        say(f"Deleted job {job_id}. Its checkpoints stay in {directory}")


def profile(job_id: str, seconds: float | None, rank: int, out: Path | None, json_output: bool) -> None:
    from meshwright.launch.profiles import NOTE
    from meshwright.spec import InputError
    from meshwright_client.profiles import PERFETTO_FILE

    if out and out.exists() and not out.is_dir():
        raise InputError(f"--out: {out} is a file. Use a folder.")
    with Client() as client:
        job = client.job(job_id)
        logs = out or Path(f"profile-{job.status().id}")
        folder = job.profile(logs, seconds=seconds, rank=rank)
    if (folder / NOTE).exists():
        tell((folder / NOTE).read_text())
    if json_output:
        say_json({"id": job_id, "rank": rank, "logdir": str(logs), "perfetto": str(folder / PERFETTO_FILE)})
    else:
        say(f"XProf:    xprof --logdir {shlex.quote(str(logs))}")
        say(f"Perfetto: open {folder / PERFETTO_FILE}")


def _watch(job: Job, json_output: bool) -> int:
    try:
        return report_outcome(follow(job, json_output), json_output)
    except KeyboardInterrupt:
        tell(f"Job {job.id} goes on. `meshwright stop {job.id}` stops it.")
        raise
