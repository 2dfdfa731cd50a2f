"""What the loop trains: a model and its loss, from the user's code or from an objective."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meshwright.sharding import Rules
from meshwright.spec import InputError
from meshwright.task.misspelt_attributes import check_near_misses
from meshwright.task.traits import Traits

MOST_BATCH_THREADS = 256

ReadRows = Callable[..., Any]
"""`(rows)` or `(rows, keys)`, to a pytree of arrays."""


@dataclass(frozen=True)
class Loss:
    """Sums over a batch. The loop adds them up over devices and microbatches, and divides once."""

    total: Any
    count: Any
    """How many things `total` is the sum of."""
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """More sums, each of which is logged divided by `count`."""
    model: Any = None
    """The model with new values for what is not trained, such as batch norm's. NNX models change in place."""


@dataclass(frozen=True)
class TalliedLoss(Loss):
    """An objective's loss, with counts that the step needs over the whole batch."""

    tallies: Any = None
    """A pytree of arrays. They are summed over the devices already, and the step sums the microbatches'."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """Your own model, as a job's `task.entry` returns it. docs/guides/your-own-code.md has examples."""

    init: Callable[[jax.Array], Any]
    """From a random key to the model, which is any pytree."""
    loss: Callable[[Any, Any, jax.Array], Loss | tuple[Any, Any]]
    """From the model, a batch and a random key for each row to a `Loss`, or just `(total, count)`."""
    batch: ReadRows | None = None
    """From row numbers to a pytree of arrays with those rows. Without it, the job's `data` gives batches.

    With a second parameter, it also gets a random key for each row, which differs from epoch to epoch.
    """
    batch_threads: int | None = None
    """How many threads of a host call `batch` or `eval_batch` at once. Without it, one does."""
    rows: int | None = None
    """How many rows there are, to be shuffled each epoch. Without it, row numbers count up for ever."""
    eval_batch: ReadRows | None = None
    eval_rows: int | None = None
    eval_loss: Callable[[Any, Any, jax.Array], Loss | tuple[Any, Any]] | None = None
    """Replaces `loss` in evaluation, for example to turn dropout off."""
    on_evaluation: Callable[[int, Any], Mapping[str, Any] | None] | None = None
    """Every host calls it with the step and the model at each evaluation. It may return numbers by name."""
    weights: Callable[[], Any] | None = None
    """Gives starting values for some or all arrays, at the same paths as in the model."""
    trainable: Callable[[str], bool] | None = None
    """Whether the parameter at a path, such as `layers/0/kernel`, is trained."""
    optimizer: Any = None
    """An Optax optimizer, or a function from the job's learning-rate schedule to one, like `optax.lion`."""
    rules: Rules = None
    """As for `shardings_for`."""
    own_collectives: bool = False
    """In manual mode, leaves parameters split over `tensor`, for a loss that does its own `psum`."""

    traits = Traits()  # Internal. It is not a field, so users cannot pass it and `as_task` never copies it.


def as_task(value: Any) -> Task:
    """Checks a `Task`, or any object that has its attributes."""
    names = [field.name for field in dataclasses.fields(Task)]
    given = {name: getattr(value, name) for name in names if getattr(value, name, None) is not None}
    check_near_misses(value, [name for name in names if name not in given])
    if not {"init", "loss"} <= given.keys():
        raise InputError(
            f"task.entry: it returned a {type(value).__name__}. Return meshwright.Task(init=..., loss=...)."
        )
    for name in ("init", "loss", "batch", "eval_batch", "eval_loss", "on_evaluation", "weights", "trainable"):
        if name in given and not callable(given[name]):
            raise InputError(f"Task.{name}: expected a function, got a {type(given[name]).__name__}.")
    for name in ("rows", "eval_rows"):
        if name in given and not (isinstance(given[name], int | np.integer) and 0 < given[name] < 2**31):
            raise InputError(f"Task.{name}: expected a count from 1 to 2**31 - 1, got {given[name]!r}.")
    threads = given.get("batch_threads", 1)
    if isinstance(threads, bool) or not (
        isinstance(threads, int | np.integer) and 0 < threads <= MOST_BATCH_THREADS
    ):
        raise InputError(
            f"Task.batch_threads: expected a count from 1 to {MOST_BATCH_THREADS}, got {threads!r}."
        )
    if "on_evaluation" in given and _refuses(given["on_evaluation"], 2):
        raise InputError("Task.on_evaluation: it must take two arguments, the step and the model.")
    for name, needed in (
        ("batch_threads", "batch"),
        ("rows", "batch"),
        ("eval_batch", "batch"),
        ("eval_batch", "eval_rows"),
        ("eval_rows", "eval_batch"),
    ):
        if name in given and needed not in given:
            raise InputError(f"Task.{name}: it needs Task.{needed} too.")
    return Task(**given)


def _refuses(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * arguments)
    except TypeError:
        return True
    except ValueError:  # It has no signature to go by.
        pass
    return False


def as_loss(value: Any, source: str = "Task.loss") -> Loss:
    loss = Loss(*value) if isinstance(value, tuple) and 2 <= len(value) <= 4 else value
    if not isinstance(loss, Loss):
        raise InputError(f"{source}: return the sum of the losses and their count, and not a mean.")
    for name, number in {"total": loss.total, "count": loss.count, **loss.metrics}.items():
        if np.shape(number):
            raise InputError(f"{source}: {name} has the shape {np.shape(number)}. Sum it to one number.")
    for name in loss.metrics:
        if not (isinstance(name, str) and name.isidentifier()) or name == "loss" or name.startswith("eval_"):
            raise InputError(f"{source}: {name!r} cannot name a metric. Use a name like top_5_accuracy.")
    return loss
