"""What any value in a job must be, so that JSON, gRPC and the store carry it unchanged."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

from meshwright.schema.errors import InputError
from meshwright.spec.argument_keys import spelt, within_args

Place = tuple[str, ...]
"""The keys that lead to a value, such as `("task", "args")`. A list's items share the list's place."""

MOST_BYTES = 256 * 1024
MOST_VALUES = 20_000
MOST_DEPTH = 32
MOST_DIGITS = 300

_TOO_LARGE = 10**MOST_DIGITS


def checked_copy(root: Any, place: Place = (), most_values: int = MOST_BYTES) -> Any:
    """A copy whose keys are all text, and whose sequences are lists. Unknown types are left to the schema."""
    count = 0

    def visit(value: Any, place: Place, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > most_values:
            refuse(place, f"a job may have at most {most_values:,} values. Put large ones in a file")
        if depth > MOST_DEPTH:
            refuse(place[:3], f"values may nest at most {MOST_DEPTH} deep")
        if isinstance(value, dict):
            items = [(_key(key, place), item) for key, item in value.items()]
            return {key: visit(item, (*place, key), depth + 1) for key, item in items}
        if isinstance(value, list | tuple):
            return [visit(item, place, depth + 1) for item in value]
        if hasattr(value, "tolist"):  # NumPy's numbers, as from a sweep.
            return visit(value.tolist(), place, depth + 1)
        _check_scalar(value, place)
        return value

    return visit(root, place, len(place))


def places_of_nuls(value: Any, place: Place = ()) -> Iterator[Place]:
    """Yields the place of each key or value of a checked copy that holds a NUL character."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from places_of_nuls([key, item], (*place, key))
    elif isinstance(value, list):
        for item in value:
            yield from places_of_nuls(item, place)
    elif isinstance(value, str) and "\0" in value:
        yield place


def refuse(place: Place, problem: str) -> NoReturn:
    raise InputError(f"{dotted(place)}: {problem}.")


def dotted(place: Place) -> str:
    """The place as an error shows it: dotted, shortened, and on one line."""
    parts = (part[:200] for part in place)
    return ".".join(part if part.isprintable() else repr(part) for part in parts)[:200] or "the job"


def _key(key: Any, place: Place) -> str:
    if not isinstance(key, str) and hasattr(key, "tolist"):
        key = key.tolist()
    _check_scalar(key, place)
    if isinstance(key, str) or within_args(place) is None:
        return str(key)
    if not within_args(place):
        refuse(
            place, f"the key {key!r} cannot name a keyword argument. Put it under one, as in {{x: {{0: 1}}}}"
        )
    return spelt(key) or refuse(place, f"a key cannot be a {type(key).__name__}. Use text or a number")


def _check_scalar(value: Any, place: Place) -> None:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            near = value[max(error.start - 30, 0) : error.start + 30]
            refuse(place, f"{near!r} cannot be written as UTF-8. Replace the {value[error.start]!a} in it")
    elif isinstance(value, float) and not math.isfinite(value):
        advice = f'. Pass it as the text "{value}"' if within_args(place) else ""
        refuse(place, f"must be a finite number, got {value}{advice}")
    elif isinstance(value, int) and abs(value) >= _TOO_LARGE:
        refuse(place, f"a whole number may have at most {MOST_DIGITS} digits")
