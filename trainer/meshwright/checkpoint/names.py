"""The names of arrays in a checkpoint: the parts of a path, joined by dots."""

import urllib.parse
from collections.abc import Container

FROZEN = "frozen"
"""Takes the place of `parameters` in the names of a frozen model's arrays: `frozen.teacher.embedding`."""
AVERAGES = "ema."
"""Takes the place of `parameters.` in the name of a weight's moving average."""
AVERAGE_MASS = "ema_mass"
"""The share that the steps so far have in a moving average, by which it is divided: `1 - decay**steps`."""


def array_name(*path: str) -> str:
    """Percent-encodes every character except letters, digits, `_` and `-`, so that names never clash."""
    quoted = (urllib.parse.quote(part, safe="") for part in path)
    return ".".join(part.replace(".", "%2E").replace("~", "%7E") for part in quoted)


def average_name(parameter: str) -> str:
    return AVERAGES + parameter.removeprefix("parameters.")


def is_of_average(name: str) -> bool:
    return name.startswith(AVERAGES) or name == AVERAGE_MASS


def is_of_frozen_model(name: str) -> bool:
    return name.startswith(f"{FROZEN}.")


def evaluated_name(parameter: str, saved: Container[str]) -> str:
    """The array that stands for a weight outside training: its moving average, if that is among `saved`."""
    return average_name(parameter) if average_name(parameter) in saved else parameter


def array_path(name: str) -> list[str]:
    return [urllib.parse.unquote(part) for part in name.split(".")]
