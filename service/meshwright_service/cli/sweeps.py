"""The commands on sweeps. Those that return an int give an exit status."""

import dataclasses
import re
import time
from pathlib import Path
from typing import Any

from meshwright_client import Client, Sweep, SweepStatus
from meshwright_client.discovery import input_error
from meshwright_client.search_space import parse_over, value_text
from meshwright_service.cli.terminal import say, say_json, say_table, tell
from meshwright_service.cli.views import loss_text, progress_text, status_json

_POLL_SECONDS = 0.5


def is_sweep(id: str) -> bool:
    return re.fullmatch(r"s[0-9a-f]{10}", id) is not None


def submit(
    path: Path, over: list[str], overrides: dict[str, Any], following: bool, json_output: bool, **options: Any
) -> int:
    with Client(notify=tell) as client:
        sweep = client.submit_sweep(path, parse_over(over), overrides, **options)
        if json_output:
            runs = sorted(sweep.status(reconnect=True).runs, key=lambda run: run.index)
            say_json({"id": sweep.id, "jobs": [run.job.id for run in runs]})
        else:
            say(sweep.id)
        return _watch(sweep, json_output) if following else 0


def list_sweeps(json_output: bool) -> None:
    with Client() as client:
        found = list(client.sweeps())
    if json_output:
        for sweep in found:
            _say_json(sweep)
        return
    say_table(
        ["ID", "NAME", "OWNER", "STATE", "RUNS_ENDED", "BEST_SCORE", "BEST_RUN"],
        (
            [
                *(sweep.id, sweep.name, sweep.owner, sweep.state, f"{sweep.ended_runs}/{sweep.size}"),
                *((loss_text(sweep.best.score), sweep.best.job.name) if sweep.best else ("-", "-")),
            ]
            for sweep in found
        ),
    )


def status(id: str, json_output: bool) -> None:
    with Client() as client:
        _show(client.sweep(id).status(), json_output)


def watch(id: str, json_output: bool) -> int:
    with Client(notify=tell) as client:
        return _watch(client.sweep(id), json_output)


def stop(id: str, now: bool, json_output: bool) -> int:
    with Client(notify=tell) as client:
        client.sweep(id).stop(now=now)
        _show(client.sweep(id).wait(), json_output)
    return 0


def resume(id: str, step: str | None, overrides: dict[str, Any], force: bool, json_output: bool) -> None:
    for flag, is_given in (("--step", step is not None), ("--set", overrides), ("--force", force)):
        if is_given:
            raise input_error(f"{flag}: a sweep goes on as it was. To change a run, resume that run's job.")
    with Client() as client:
        for note in client.sweep(id).resume():
            tell(note)
        if json_output:
            _say_json(client.sweep(id).status())
        else:
            say(f"Sweep {id} goes on. Follow it with `meshwright watch {id}`.")


def delete(id: str, checkpoints: bool, json_output: bool) -> None:
    with Client() as client:
        count = client.sweep(id).delete(checkpoints=checkpoints)
    if json_output:
        say_json({"id": id, "checkpoints_deleted": count > 0})
    else:
        say(f"Deleted sweep {id} and its runs. Their checkpoints {'are deleted too' if count else 'stay'}.")


def _watch(sweep: Sweep, json_output: bool) -> int:
    """Tells of each run as it ends, and then shows the ranking."""
    told = set[str]()
    try:
        while not (status := sweep.status(reconnect=True)).ended:
            for run in (run for run in status.runs if run.job.ended and run.job.id not in told):
                told.add(run.job.id)
                job, score = run.job, f"{status.metric} {loss_text(run.score)}"
                tell(f"{job.name} {job.state} at step {job.step}, {score}. {job.reason or ''}".strip())
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        tell(f"Sweep {sweep.id} goes on. `meshwright stop {sweep.id}` stops it.")
        raise
    _show(status, json_output)
    return int(status.state == "failed")


def _show(sweep: SweepStatus, json_output: bool) -> None:
    if json_output:
        _say_json(sweep)
        return
    progress = f"{sweep.ended_runs} of {sweep.size} runs ended"
    say(f"Sweep {sweep.id} ({sweep.name}) of {sweep.owner}: {sweep.state}, {progress}.")
    say_table(
        ["RANK", "ID", *sweep.keys, sweep.metric.upper(), "STEP", "STATE", "REASON"],
        (
            [
                "-" if run.score is None else rank,
                run.job.id,
                *(value_text(run.values.get(key)) for key in sweep.keys),
                loss_text(run.score),
                progress_text(run.job),
                run.job.state,
                run.job.reason_code or "",
            ]
            for rank, run in enumerate(sweep.runs, 1)
        ),
    )


def _say_json(sweep: SweepStatus) -> None:
    runs = [vars(run) | {"job": status_json(run.job)} for run in sweep.runs]
    say_json(
        dataclasses.asdict(dataclasses.replace(sweep, runs=()))
        | {"created_at": sweep.created_at.isoformat(), "runs": runs}
    )
