"""Runs lm-evaluation-harness's tasks. The harness is an extra, so it is imported only on demand."""

import contextlib
import difflib
import importlib.util
import json
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from meshwright.checkpoint.host_agreement import from_lead
from meshwright.inference.load import SavedModel
from meshwright.layers import Decoder
from meshwright.ops import Target
from meshwright.scoring.files import data_settings
from meshwright.scoring.request import Request
from meshwright.spec import InputError


@dataclass(frozen=True)
class Tasks:
    index: Any
    """The harness's `TaskManager`."""
    names: list[str]


def find_tasks(request: Request) -> Tasks:
    """Checks all that needs no model."""
    if not importlib.util.find_spec("lm_eval"):
        raise InputError(
            "--tasks: this needs lm-evaluation-harness. Install Meshwright's eval extra, or with --cluster "
            "add --set environment.pip=lm_eval."
        )
    # The library for data sets would report each load, even of a local file, and wait for the answer.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    from lm_eval.tasks import TaskManager

    for folder in request.task_folders:
        if not os.path.isdir(folder):
            raise InputError(f"--include-path: {folder} is not a folder.")
    if request.samples_file and jax.process_index() == 0:
        file = Path(request.samples_file)
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise InputError(f"--samples: {file} cannot be written. Use a file in a folder that exists.")
    index = TaskManager(include_path=request.task_folders, include_defaults=False)
    if not set(request.tasks) <= set(index.all_subtasks):  # The harness's own take seconds to list.
        index = TaskManager(include_path=request.task_folders)
    names = []
    for name in request.tasks:
        if not (matches := index.match_tasks([name])):
            near = difflib.get_close_matches(name, index.all_tasks, 1)
            advice = (
                f"Did you mean {near[0]}?" if near else "For your own, give its folder as --include-path."
            )
            raise InputError(f"--tasks: there is no task {name[:200]}. {advice}")
        names += matches
    return Tasks(index, list(dict.fromkeys(names)))


def check_model_for_tasks(saved: SavedModel, request: Request) -> None:
    if request.chat_template and "default" not in saved.tokenizer.templates:
        raise InputError("--chat-template: SOURCE has no chat template. Leave it out.")
    if (positions := saved.spec.architecture().most_positions) and (request.max_length or 0) > positions:
        raise InputError(f"--max-length: this model has {positions} positions. Use no more.")


def score_tasks(
    saved: SavedModel, model: Decoder, target: Target, tasks: Tasks, request: Request
) -> list[dict[str, Any]]:
    """One object for each task, and for each group that has metrics of its own."""
    from lm_eval.evaluator import evaluate

    from meshwright.inference.harness import HarnessModel

    variables = data_settings(saved, request).chat_template_kwargs
    # For error bars the harness would fork, which JAX's threads do not survive.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    if request.runs_unsafe_code:
        os.environ.setdefault("HF_ALLOW_CODE_EVAL", "1")
    with contextlib.redirect_stdout(sys.stderr), _naming_the_tasks():
        found = evaluate(
            HarnessModel(saved, model, target, request.batch_size, variables, request.max_length),
            _loaded(tasks, request.few_shot),
            limit=request.limit,
            apply_chat_template=request.chat_template,
            fewshot_as_multiturn=True,
            system_instruction=request.system,
            confirm_run_unsafe_code=request.runs_unsafe_code,
            log_samples=bool(request.samples_file),
        )
    if file := request.samples_file:
        from_lead(lambda: _write_samples(file, found["samples"]))
    return list(_results(found))


def _loaded(tasks: Tasks, few_shot: int | None) -> Any:
    """Sets them up as the harness's `simple_evaluate` does, which would also run git and import PyTorch."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    loaded = tasks.index.load([*tasks.names])
    for task in loaded["tasks"].values():
        if (own := task.get_config("num_fewshot")) != 0:
            task.set_config(key="num_fewshot", value=(own or 0) if few_shot is None else few_shot)
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
    return loaded


@contextlib.contextmanager
def _naming_the_tasks() -> Iterator[None]:
    """A task is a program with a data set, and can fail in any way. Errors from our side pass as they are."""
    try:
        yield
    except Exception as error:
        trace, modules = error.__traceback__, []
        while trace:
            modules.append(trace.tb_frame.f_globals.get("__name__", ""))
            trace = trace.tb_next
        if any(name.startswith("meshwright.inference") for name in modules):
            raise
        said = " ".join(str(error).replace("confirm_run_unsafe_code=True", "--run-unsafe-code").split())
        raise InputError(f"--tasks: the harness raised {type(error).__name__}: {said}") from error


def _results(found: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name, values in found["results"].items():
        # A metric's key has its filter's name after a comma. An error bar that was not computed is "N/A".
        metrics = {
            key.removesuffix(",none"): float(value)
            for key, value in values.items()
            if "," in key and not isinstance(value, str | list | tuple | dict | None)
        }
        if metrics:
            documents = found["n-samples"].get(name, {}).get("effective", values.get("sample_len"))
            yield {
                "task": name,
                "metrics": metrics,
                "documents": documents,
                "few_shot": found["n-shot"].get(name),
            }


def _write_samples(path: str, samples: dict[str, list[dict[str, Any]]]) -> None:
    from lm_eval.utils import handle_non_serializable

    with open(path, "w", encoding="utf-8") as file:
        for task, own in samples.items():
            file.writelines(
                json.dumps({"task": task} | x, default=handle_non_serializable) + "\n" for x in own
            )
