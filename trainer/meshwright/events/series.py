"""A logged step as named numbers, the same for curves, CSV and TensorBoard."""

import math
from collections.abc import Iterable

from meshwright.events.kinds import Evaluated, Step

MEASURES = (
    "loss",
    "eval_loss",
    "gradient_norm",
    "learning_rate",
    "tokens_per_second",
    "mfu",
    "step_seconds",
    "memory_bytes",
)
OWN = "metrics."
"""Comes before the name of each of a task's own metrics."""
IMBALANCE = "expert_imbalance"
"""The series of the most uneven layer at each step. Each layer's own is `expert_imbalance.NUMBER`."""


def series_of(step: Step) -> dict[str, float]:
    """The step's values by name, without those that were not measured, and without each layer's own."""
    values = {name: value for name in MEASURES if (value := getattr(step, name)) is not None}
    if math.isnan(step.learning_rate):
        del values["learning_rate"]
    if step.expert_imbalance:
        values[IMBALANCE] = max(step.expert_imbalance.values())
    return values | {OWN + name: value for name, value in step.metrics.items()}


def series_before_training(initial: Evaluated) -> dict[str, float]:
    loss = {} if initial.eval_loss is None else {"eval_loss": initial.eval_loss}
    return loss | {OWN + name: value for name, value in initial.metrics.items()}


def layer_series_of(step: Step) -> dict[str, float]:
    return {_layer_name(layer): ratio for layer, ratio in step.expert_imbalance.items()}


def table_header(names: Iterable[str], expert_layers: Iterable[int] = ()) -> list[str]:
    """Every measure, then those of `names` that are a task's own, and then the experts' imbalance."""
    header = ["step", *MEASURES, *sorted({name for name in names if name.startswith(OWN)})]
    if layers := sorted(set(expert_layers)):
        header += [IMBALANCE, *map(_layer_name, layers)]
    return header


def table_row(step: Step, header: list[str]) -> list[float | None]:
    values = series_of(step) | layer_series_of(step) | {"step": step.step}
    return [values.get(name) for name in header]


def _layer_name(layer: int) -> str:
    return f"{IMBALANCE}.{layer}"
