"""Finds an attribute of a user's task that was meant to be one of ours, such as `eval_los`."""

import inspect
import string
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from meshwright.spec import InputError

_LONGEST_SHORT_NAME = 5


def _takes(count: int) -> Callable[[Any], bool]:
    def fits(value: Any) -> bool:
        try:
            inspect.signature(value).bind(*[None] * count)
        except (TypeError, ValueError):
            return False
        return True

    return fits


def _takes_rows(value: Any) -> bool:
    """A task's own helpers often take two arguments, so the second counts only if it is named for keys."""
    return _takes(1)(value) or (_takes(2)(value) and "keys" in inspect.signature(value).parameters)


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and bool(value > 1)


_FITS: dict[str, Callable[[Any], bool]] = {
    "init": _takes(1),
    "loss": _takes(3),
    "batch": _takes_rows,
    "batch_threads": _is_count,
    "rows": _is_count,
    "eval_batch": _takes_rows,
    "eval_rows": _is_count,
    "eval_loss": _takes(3),
    "on_evaluation": _takes(2),
    "weights": _takes(0),
    "trainable": _takes(1),
    "optimizer": lambda value: _takes(1)(value) or (hasattr(value, "init") and hasattr(value, "update")),
    "rules": lambda value: isinstance(value, Mapping | list | tuple) or callable(value),
    "own_collectives": lambda value: value is True,
}
"""Whether a value could serve as each attribute. `weight = 0.5` could not be `weights`, so it is no typo."""


def check_near_misses(task: Any, missing: Iterable[str]) -> None:
    """Refuses an attribute that looks like a typo for one of the `missing` attributes of `Task`."""
    theirs = [name for name in dir(task) if not name.startswith("_")]
    for ours in missing:
        typos, fits = _typos(_letters(ours)), _FITS.get(ours, callable)
        for name in theirs:
            if name != ours and _letters(name) in typos and fits(getattr(task, name, None)):
                raise InputError(
                    f"Task.{name}: this attribute is not used. Did you mean {ours}? If it is your own, "
                    f"name it _{name}."
                )


def _letters(name: str) -> str:
    return name.lower().removesuffix("_fn").replace("_", "").replace("evaluation", "eval")


def _typos(name: str) -> set[str]:
    """The name, its plural, and what one wrong keystroke after its first letter makes of it."""
    found = {name, f"{name}s", f"{name}es"}
    for head, tail in ((name[:index], name[index:]) for index in range(1, len(name) + 1)):
        found |= {head + tail[1:], head + tail[1::-1] + tail[2:], head + head[-1] + tail}
        if len(name) > _LONGEST_SHORT_NAME:  # Another letter makes a short name another word, as `roles`.
            found |= {head + letter + rest for letter in string.ascii_lowercase for rest in (tail, tail[1:])}
    return found
