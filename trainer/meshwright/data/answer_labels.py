"""Whether a record or a message is marked as a bad answer."""

import contextlib
from collections.abc import Mapping
from typing import Any

from meshwright.data.examples import Unfit
from meshwright.data.field_values import is_null

RECORD_MARKS = ("label", "kto_tag", "weight")

_MESSAGE_MARKS = ("weight", "label", "train", "training", "loss")
_BAD = {"false", "bad", "rejected", "undesirable", "incorrect", "wrong"}
# As a record's label, each of these may judge the answer, or may be the class that the answer names.
_DOUBTFUL = {"no", "n", "f", "negative", "neg", "fail", "failed", "unsafe", "harmful", "toxic"}


def is_bad_record(record: Mapping[str, Any]) -> bool:
    """Raises for a label that could be either a verdict or a class. Any other word counts as a class."""
    marks = {key: _read(record[key]) for key in RECORD_MARKS if not is_null(record.get(key))}
    label = marks.get("label", 1)
    if label in _DOUBTFUL if isinstance(label, str) else label not in (0, 1):
        raise Unfit(
            f"its label is {str(record['label'])[:80]}. A label of false or 0 marks a bad answer, which is "
            "skipped. If this one means something else, set data.fields to {label: null}."
        )
    return any(map(_is_false, marks.values()))


def is_bad_message(message: Mapping[str, Any]) -> bool:
    return any(_is_false(_read(message[key])) for key in _MESSAGE_MARKS if key in message)


def _read(mark: Any) -> str | float:
    """A mark as a number, or else as lower-case text. A spreadsheet stores its numbers as text too."""
    if isinstance(mark, int | float):
        return mark
    with contextlib.suppress(ValueError, TypeError):
        return float(mark)
    return str(mark).strip().lower()


def _is_false(mark: str | float) -> bool:
    return mark in _BAD or mark in _DOUBTFUL if isinstance(mark, str) else mark <= 0
