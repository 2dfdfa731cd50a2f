"""The commands that show jobs and the cluster, and change nothing."""

import csv
import dataclasses
import json
import math
import sys
from datetime import UTC, datetime
from typing import Any

from meshwright.events import Step
from meshwright.events.series import IMBALANCE, series_of, table_header, table_row
from meshwright_client import Client, JobStatus, plan_summary
from meshwright_client.discovery import input_error
from meshwright_client.report import duration_text
from meshwright_protos.v1.limits import FIRST_ADMIN
from meshwright_service.cli.terminal import plain, say, say_json, say_table, step_json, tell


def list_jobs(json_output: bool, **selection: Any) -> None:
    with Client() as client:
        jobs = list(client.jobs(**selection))
    if json_output:
        for job in jobs:
            say_status_json(job)
        return
    columns: dict[str, list[object]] = {
        "ID": [job.id for job in jobs],
        "NAME": [job.name for job in jobs],
        "STATE": [job.state for job in jobs],
        "STEP": [progress_text(job) for job in jobs],
        "LOSS": [loss_text(job.loss) for job in jobs],
        "HOSTS": [_hosts(job) for job in jobs],
        "PRIORITY": [job.priority for job in jobs],
    }
    # Someone who works alone, with no tags or held-out data, gets none of these.
    if any(job.reward is not None for job in jobs):
        columns["REWARD"] = [loss_text(job.reward) for job in jobs]
    if any(job.best_eval_loss is not None for job in jobs):
        columns["BEST_EVAL"] = [loss_text(job.best_eval_loss) for job in jobs]
    if any(job.owner != FIRST_ADMIN for job in jobs):
        columns["OWNER"] = [job.owner for job in jobs]
    if any(job.tags for job in jobs):
        columns["TAGS"] = [",".join(job.tags) or "-" for job in jobs]
    columns["REASON"] = [job.reason_code or "" for job in jobs]
    say_table(list(columns), zip(*columns.values(), strict=True))


def status(job_id: str, json_output: bool) -> None:
    with Client() as client:
        job = client.job(job_id).status()
    if json_output:
        say_status_json(job)
        return
    mesh = " x ".join(f"{axis} {size}" for axis, size in (job.mesh or {}).items())
    lines = [
        ("id", job.id),
        ("name", job.name),
        ("owner", job.owner != FIRST_ADMIN and job.owner),
        ("tags", ", ".join(job.tags)),
        ("sweep", job.sweep),
        ("objective", job.objective != "next_token" and job.objective),
        ("state", job.state),
        ("reason", job.reason and f"{job.reason} ({job.reason_code})"),
        ("held by", job.wait and f"{job.wait.why} ({job.wait.held_by})"),
        ("starts", job.wait and _start_text(job.wait.start)),
        ("step", job.total_steps and progress_text(job)),
        ("reward", job.reward is not None and loss_text(job.reward)),
        ("loss", job.loss is not None and loss_text(job.loss)),
        ("eval loss", job.eval_loss is not None and loss_text(job.eval_loss)),
        ("initial eval", job.initial_eval_loss is not None and loss_text(job.initial_eval_loss)),
        (
            "best eval",
            job.best_step is not None and f"{loss_text(job.best_eval_loss)} at step {job.best_step}",
        ),
        ("priority", str(job.priority)),
        ("attempt", job.attempt),
        ("retries", f"{job.retries} of {job.max_retries} used"),
        (
            "hosts",
            f"{job.hosts} of the {job.requested_hosts} asked for"
            if job.hosts < job.requested_hosts
            else job.hosts,
        ),
        ("mesh", mesh and f"{mesh}, in {job.mode} mode"),
        ("plan", job.plan and plan_summary(job.plan)),
        *(("note", note) for note in (job.plan.notes if job.plan else ())),
        ("forced", job.force and "It goes ahead even if the planner says that it cannot fit."),
        *((f"rank {worker.rank}", f"process {worker.pid} on {worker.host}") for worker in job.workers),
        ("checkpoints", job.checkpoint_directory),
        ("submitted", f"{job.created_at.astimezone():%Y-%m-%d %H:%M:%S}"),
        ("result", job.result is not None and json.dumps(job.result, ensure_ascii=False)),
    ]
    for label, value in lines:
        if value:
            say(f"{label:<13}{value}")
    for line in (job.traceback or "").splitlines():
        say(line)


def logs(job_id: str, follow: bool, rank: int | None, json_output: bool) -> None:
    with Client(notify=tell) as client:
        for line in client.job(job_id).logs(follow=follow, rank=rank, marks=not json_output):
            if json_output:
                say_json({**dataclasses.asdict(line), "time": line.time.isoformat()})
            else:
                say(f"{line.time.astimezone():%Y-%m-%d %H:%M:%S} [rank {line.rank}] {line.text}")


def metrics(job_id: str, csv_output: bool, json_output: bool) -> None:
    _check_one_format(csv_output, json_output)
    with Client() as client:
        steps = client.job(job_id).metrics()
    if csv_output:
        layers = (layer for step in steps for layer in step.expert_imbalance)
        header = table_header((name for step in steps for name in series_of(step)), layers)
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(plain, header))
        writer.writerows(table_row(step, header) for step in steps)
        return
    if json_output:
        for step in steps:
            say_json(step_json(step))
        return
    own = [step.metrics | _imbalance(step) for step in steps]
    names = sorted({name for values in own for name in values})
    say_table(
        ["STEP", "LOSS", "EVAL_LOSS", "LEARNING_RATE", "GRADIENT_NORM", "TOKENS/S", "MFU", *names],
        (
            [
                step.step,
                loss_text(step.loss),
                loss_text(step.eval_loss),
                "-" if math.isnan(step.learning_rate) else f"{step.learning_rate:.2e}",
                f"{step.gradient_norm:.3f}",
                f"{step.tokens_per_second:.0f}",
                "-" if step.mfu is None else f"{step.mfu:.1%}",
                *(f"{values[name]:.4g}" if name in values else "-" for name in names),
            ]
            for step, values in zip(steps, own, strict=True)
        ),
    )


def expert_loads(job_id: str, csv_output: bool, json_output: bool) -> None:
    _check_one_format(csv_output, json_output)
    with Client() as client:
        loads = client.job(job_id).expert_loads()
    if loads is None:
        raise input_error(f"--experts: job {job_id} has no experts, or has logged no step since it started.")
    header = ["step", "layer", *map(str, range(len(loads.tokens[0])))]
    rows = [[loads.step, layer, *row] for layer, row in zip(loads.layers, loads.tokens, strict=True)]
    if json_output:
        say_json(vars(loads))
    elif csv_output:
        csv.writer(sys.stdout, lineterminator="\n").writerows([header, *rows])
    else:
        say_table([name.upper() for name in header], rows)


def _check_one_format(csv_output: bool, json_output: bool) -> None:
    if csv_output and json_output:
        raise input_error("--csv: it cannot go with --json. Use one.")


def _imbalance(step: Step) -> dict[str, float]:
    return {IMBALANCE: max(step.expert_imbalance.values())} if step.expert_imbalance else {}


def checkpoints(job_id: str, verify: bool, json_output: bool) -> int:
    """Returns the exit status."""
    from rich.filesize import decimal

    with Client() as client:
        found = client.job(job_id).checkpoints(verify=verify)
    is_ranked = any(each.is_best for each in found)
    if json_output:
        for checkpoint in found:
            keys = ["step", "path", "bytes"]
            if is_ranked:
                keys += ["eval_loss", "is_best"]
            if verify:
                keys.append("damage")
            say_json({key: getattr(checkpoint, key) for key in keys})
    else:
        columns = {
            "STEP": [str(each.step) for each in found],
            "SIZE": [decimal(each.bytes) for each in found],
            "PATH": [each.path for each in found],
        }
        if verify:
            columns["CHECK"] = [each.damage or "ok" for each in found]
        if is_ranked:
            columns["EVAL_LOSS"] = [
                loss_text(each.eval_loss) + (" best" if each.is_best else "") for each in found
            ]
        say_table(list(columns), zip(*columns.values(), strict=True))
    if damaged := [str(each.step) for each in found if each.damage]:
        tell(
            f"error: {len(damaged)} of {len(found)} checkpoints failed the check: step {', '.join(damaged)}."
        )
    return 1 if damaged else 0


def cluster(json_output: bool) -> None:
    with Client() as client:
        nodes = client.cluster().nodes
    if json_output:
        for node in nodes:
            say_json(dataclasses.asdict(node))
        return
    say_table(
        ["HOST", "ACCELERATOR", "FREE_CHIPS", "FREE_CPU_HOSTS", "SLICE", "STATE", "JOBS"],
        (
            [
                node.host,
                node.accelerator,
                f"{node.free_chips}/{node.chips}" if node.chips else "-",
                f"{node.free_cpu_hosts}/{node.cpu_hosts}",
                f"{node.slice} ({node.topology})" if node.slice else "-",
                ",".join(state for state in ("draining", "avoided") if getattr(node, state)) or "ready",
                ",".join(node.job_ids) or "-",
            ]
            for node in nodes
        ),
    )


def say_status_json(job: JobStatus) -> None:
    say_json(status_json(job))


def status_json(job: JobStatus) -> dict[str, Any]:
    values = {**dataclasses.asdict(job), "created_at": job.created_at.isoformat()}
    values["plan"] = job.plan and job.plan.document()
    if job.wait and job.wait.start:
        values["wait"]["start"] = job.wait.start.isoformat()
    optional = ("result", "plan", "sweep", "wait", "objective", "reward")
    return {key: value for key, value in values.items() if key not in optional or value is not None}


def _start_text(start: datetime | None) -> str:
    if start is None:
        return "It is not yet known when."
    if (seconds := (start - datetime.now(UTC)).total_seconds()) < 60:
        return "within about a minute"
    return f"in about {duration_text(seconds)}, at {start.astimezone():%Y-%m-%d %H:%M}"


def progress_text(job: JobStatus) -> str:
    return f"{job.step}/{job.total_steps}" if job.total_steps else "-"


def _hosts(job: JobStatus) -> str:
    return f"{job.hosts}/{job.requested_hosts}" if job.hosts < job.requested_hosts else str(job.hosts)


def loss_text(value: float | None) -> str:
    return "-" if value is None else f"{value:z.4f}"
