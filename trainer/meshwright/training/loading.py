"""From a job to its task and its batches."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import jax

from meshwright import ops
from meshwright.data import Batch, Splits
from meshwright.data.batches import Feed
from meshwright.families.architecture import LORA
from meshwright.layers import Decoder
from meshwright.spec import InputError, JobSpec
from meshwright.spec.code import EntrySpec
from meshwright.spec.model import load_family
from meshwright.task.definition import Task, as_task


def load_task(spec: JobSpec) -> Task:
    if spec.task is not None:
        task = as_task(find_entry("task", spec.task)(**spec.task.args))
        if (task.batch is None) == (spec.data is None):
            problem = "the task has its own batches, so leave this out" if task.batch else "give data.train"
            raise InputError(f"data: {problem}{'' if task.batch else ', or give the task a batch function'}.")
        if task.batch and spec.training.eval_every_steps and not task.eval_batch:
            raise InputError("training.eval_every_steps: the task has no eval_batch to evaluate on.")
        if task.own_collectives and spec.parallelism.mode != "manual":
            raise InputError("parallelism.mode: the task has its own collectives. Use manual.")
        return task
    model = spec.model
    assert model is not None

    def init(key: jax.Array) -> Any:
        return Decoder(load_family(model).architecture(), jax.random.key_data(key)[-1])

    def loss(model: Any, batch: Batch, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        return ops.cross_entropy(
            model(batch, keys), model.output_table, batch.targets, batch.weights
        ), batch.weights.sum()

    def eval_loss(model: Any, batch: Batch, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        return ops.cross_entropy(
            model(batch), model.output_table, batch.targets, batch.weights
        ), batch.weights.sum()

    trainable = (lambda path: path.endswith(LORA)) if model.lora else None
    return Task(init=init, loss=loss, eval_loss=eval_loss, trainable=trainable)


def load_feeds(spec: JobSpec, task: Task, splits: Splits | None) -> tuple[Feed, Feed | None]:
    """For training, and for evaluation."""
    if splits is not None:
        held_out = splits.held_out and Feed.of(splits.held_out, spec.training.batch_size, pace=splits.pace)
        return Feed.of(splits.train, mixture=splits.mixture, pace=splits.pace), held_out or None
    assert task.batch is not None
    return Feed(task.batch, task.rows), task.eval_batch and Feed(task.eval_batch, task.eval_rows)


def find_entry(section: str, entry: EntrySpec) -> Callable[..., Any]:
    """Imports the function, and checks that it takes the arguments."""
    module, _, path = entry.entry.partition(":")
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module is there, and one that it imports is not.
        raise InputError(
            f"{section}.entry: there is no module {module}. Set code to the folder that holds it, or name "
            "its package in environment.pip."
        ) from None
    for name in path.split("."):
        found = getattr(found, name, None)
    if not callable(found):
        raise InputError(f"{section}.entry: the module {module} has no function {path}.")
    try:
        inspect.signature(found).bind(**entry.args)
    except TypeError as error:
        raise InputError(f"{section}.args: {entry.entry}: {error}.") from None
    return found
