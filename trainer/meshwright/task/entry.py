"""Imports the function that a job's `task` or `script` names."""

import inspect
from collections.abc import Callable
from typing import Any

from meshwright.spec import InputError, JobSpec
from meshwright.spec.code import EntrySpec, import_named
from meshwright.spec.validation import keys_that_compare_evaluations
from meshwright.task.definition import Task, as_task


def users_task(spec: JobSpec, entry: EntrySpec) -> Task:
    task = as_task(find_entry("task", entry)(**entry.args))
    if task.batch and spec.data:
        raise InputError("data: the task has its own batches, so leave this out.")
    if not task.batch and not spec.data:
        raise InputError("data: give data.train, or give the task a batch function.")
    if spec.training.eval_every_steps and not task.on_evaluation:
        if task.batch and not task.eval_batch:
            raise InputError("training.eval_every_steps: the task has no eval_batch to evaluate on.")
        if spec.data and not (spec.data.eval or spec.data.eval_fraction):
            raise InputError(
                "training.eval_every_steps: there is nothing to evaluate on. Set data.eval or "
                "data.eval_fraction, or give the task an on_evaluation."
            )
    if task.own_collectives and spec.parallelism.mode != "manual":
        raise InputError("parallelism.mode: the task has its own collectives. Use manual.")
    if task.batch and not task.eval_batch and (keys := keys_that_compare_evaluations(spec)):
        raise InputError(f"{keys[0]}: this goes by the evaluation loss. Give the task an eval_batch.")
    return task


def find_entry(section: str, entry: EntrySpec) -> Callable[..., Any]:
    """Imports the function, and checks that it takes the arguments."""
    found, (module, _, path) = import_named(f"{section}.entry", entry.entry), entry.entry.partition(":")
    if not callable(found):
        raise InputError(f"{section}.entry: the module {module} has no function {path}.")
    try:
        inspect.signature(found).bind(**entry.args)
    except TypeError as error:
        raise InputError(f"{section}.args: {entry.entry}: {error}.") from None
    return found
