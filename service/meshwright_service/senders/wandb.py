"""Runs in Weights & Biases, or in its offline files. The mode and the key come from the environment."""

import os
import shutil
import threading
from pathlib import Path
from typing import Any

import wandb

_SETTINGS: dict[str, Any] = {
    "reinit": "create_new",
    "silent": True,
    "console": "off",
    "symlink": False,
    "init_timeout": 30,
    "finish_timeout": 120,
    "finish_timeout_raises": True,
    "x_transaction_log_flush_interval": 1,
    # These would describe the service's machine and not the job's, and would ask a cloud's metadata host.
    "disable_code": True,
    "disable_git": True,
    "sagemaker_disable": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}

_runs: dict[str, wandb.Run] = {}
_starting = threading.Lock()  # `wandb.init` changes what all runs share.


def begin(
    run: str,
    section: dict[str, Any],
    known_as: str,
    name: str,
    labels: dict[str, str],
    tags: list[str],
    config: dict[str, Any],
    started_at: float,
) -> dict[str, Any]:
    """Finds or makes the run, whose id in W&B is `run`."""
    folder = Path.cwd() / run
    if section["offline"]:
        # W&B cannot add to an offline file. So it is written anew, and one file always holds the whole run.
        folder = Path(os.environ["OFFLINE_FOLDER"], run)
        if folder.exists():
            shutil.rmtree(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with _starting:
        _runs[run] = begun = wandb.init(
            entity=section["entity"],
            project=section["project"],
            dir=folder,
            id=run,
            name=name,
            tags=tags,
            group=labels.get("sweep"),
            config=config | {"meshwright": labels},
            resume=None if section["offline"] else "allow",
            settings=wandb.Settings(**_SETTINGS),
        )
    place = str(Path(begun.dir).parent) if section["offline"] else begun.url
    return {"id": run, "place": place, "last_step": begun.step - 1}


def log(run: str, rows: list[tuple[int, float, dict[str, float]]]) -> None:
    for step, time, values in rows:
        # W&B reads a dot as nesting, and groups its charts by what precedes a slash.
        row = {name.replace(".", "/", 1): value for name, value in values.items()}
        _runs[run].log(row | {"_timestamp": time}, step=step, commit=True)


def end(run: str, state: str, time: float) -> None:
    """Returns once W&B has all of the run."""
    _runs[run].summary["meshwright_state"] = state
    _runs.pop(run).finish(exit_code=int(state == "failed"))
    shutil.rmtree(Path.cwd() / run, ignore_errors=True)


def leave(run: str) -> None:
    if run in _runs:
        _runs.pop(run).finish()
