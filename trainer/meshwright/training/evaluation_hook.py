"""Calls a task's `on_evaluation`, and turns what it returns into metrics."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.events.progress import Stage, mark, position
from meshwright.spec import InputError
from meshwright.training.state import State, StateLayout

MOST_METRICS = 100


class EvaluationHook:
    """Every host calls it at the same steps, since the hook may compute with arrays that span hosts."""

    def __init__(self, states: StateLayout) -> None:
        self.states = states

    def __call__(self, step: int, state: State, taken: Collection[str] = ()) -> dict[str, float]:
        """`eval_NAME` for each number. `state` has the evaluated weights, and `taken` the other metrics."""
        if (hook := self.states.task.on_evaluation) is None:
            return {}
        stage, at, part = position()
        mark(Stage.EVALUATING, step, part + 1 if (stage, at) == (Stage.EVALUATING, step) else 0)
        arrays = [state[name] for name in self.states.names]
        result = hook(step, self.states.model.fill(arrays))
        if any(array.is_deleted() for array in arrays):
            raise InputError(
                "Task.on_evaluation: it donated or deleted an array of the model, which training still "
                "needs. Leave out donate_argnums, or pass a copy."
            )
        if result is None:
            return {}
        if not isinstance(result, Mapping):
            raise InputError(
                f"Task.on_evaluation: it returned a {type(result).__name__}. "
                'Return None, or numbers by name, like {"accuracy": 0.9}.'
            )
        if len(result) > MOST_METRICS:
            raise InputError(
                f"Task.on_evaluation: it returned {len(result)} numbers. Return at most {MOST_METRICS}."
            )
        return {_metric_name(name, taken): _number(name, value) for name, value in result.items()}


def _metric_name(name: Any, taken: Collection[str]) -> str:
    if not (isinstance(name, str) and name.isidentifier()) or name.startswith("eval_"):
        raise InputError(
            f"Task.on_evaluation: {name!r:.100} cannot name a metric. Use a name like top_5_accuracy, "
            "which is logged as eval_top_5_accuracy."
        )
    if name == "loss" or f"eval_{name}" in taken:
        raise InputError(
            f"Task.on_evaluation: eval_{name} comes from the held-out rows. Use another name, like my_{name}."
        )
    return f"eval_{name}"


def _number(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real):
        return float(value)
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise InputError(f"Task.on_evaluation: {name} is a {type(value).__name__}. Return a number.")
    if value.shape:
        raise InputError(f"Task.on_evaluation: {name} has the shape {value.shape}. Reduce it to one number.")
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool)):
        raise InputError(f"Task.on_evaluation: {name} has the type {value.dtype}. Return a real number.")
    return float(value)
