"""The values in a record's fields, as tables and spreadsheets store them."""

import base64
import contextlib
import datetime
import json
import math
from collections.abc import Iterable
from typing import Any

from meshwright.data.examples import Unfit

_KEYS_OF_MESSAGES = (("role", "content"), ("role", "tool_calls"), ("from", "value"))


def from_json(field: str, value: Any, kind: type) -> Any:
    """Parses a list or an object that a table stores as JSON. An empty cell gives None."""
    if is_null(value) or (isinstance(value, str) and not value.strip()):
        return None
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        found = f"text that is not valid JSON: {value[:40]!r}"
    else:
        if isinstance(value, kind | None):
            return value
        found = kind_of(value)
    raise Unfit(f"{field} is {found}. Use {kind_of(kind())}, or the JSON of one.")


def text_from(field: str, value: Any) -> str:
    """A field's value as text. A number is accepted, since an answer may be one."""
    if is_null(value):
        return ""
    if type(value) not in (str, int, float):
        raise Unfit(f"{field} is {kind_of(value)}. Use text.")
    return str(value)


def spells_messages(value: Any) -> bool:
    """Whether `value` is text that holds a list of messages: as JSON, or as pandas prints one in a cell."""
    if not (isinstance(value, str) and value.startswith("[") and value.rstrip().endswith("]")):
        return False
    with contextlib.suppress(ValueError, RecursionError):
        items = json.loads(value)
        return bool(items) and all(isinstance(item, dict) and _is_message(item) for item in items)
    has_keys = any(all(f"'{key}': " in value for key in pair) for pair in _KEYS_OF_MESSAGES)
    return value.startswith("[{'") and has_keys


def as_json_value(value: Any) -> Any:
    """A table's value in JSON's types. NaN becomes None, and what JSON has no type for becomes text."""
    if isinstance(value, dict):
        return {as_json_value(key): as_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def is_null(value: Any) -> bool:
    return value is None or value != value


def kind_of(value: Any) -> str:
    names = {dict: "an object", list: "a list", bool: "true or false", int: "a number", float: "a number"}
    return (names | {str: "text", type(None): "null"}).get(type(value), type(value).__name__)


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name)[1:-1] for name in names)[:300] or "none"


def _is_message(item: dict[str, Any]) -> bool:
    return any({*pair} <= item.keys() for pair in _KEYS_OF_MESSAGES)
