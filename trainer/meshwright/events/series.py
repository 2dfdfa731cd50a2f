"""A logged step as named numbers, the same for curves, CSV and TensorBoard."""

import math
from collections.abc import Iterable

from meshwright.events.kinds import Step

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


def series_of(step: Step) -> dict[str, float]:
    """The step's values by name, without those that were not measured."""
    values = {name: value for name in MEASURES if (value := getattr(step, name)) is not None}
    if math.isnan(step.learning_rate):
        del values["learning_rate"]
    return values | {OWN + name: value for name, value in step.metrics.items()}


def table_header(names: Iterable[str]) -> list[str]:
    """Every measure, and then those of `names` that are a task's own."""
    return ["step", *MEASURES, *sorted({name for name in names if name.startswith(OWN)})]


def table_row(step: Step, header: list[str]) -> list[float | None]:
    values = series_of(step) | {"step": step.step}
    return [values.get(name) for name in header]
