"""Keys in `args` that are not text. JSON has only text keys, so a document spells the key 0 as "!!int 0"."""

import json
import re
from typing import Any

_ARGS = (("task", "args"), ("script", "args"), ("objective", "rewards", "args"))

_TAGS = {bool: "bool", int: "int", float: "float", type(None): "null"}
_SPELT = re.compile(
    r"!!(?:int (-?(?:0|[1-9][0-9]{0,299}))|bool (true|false)|null (null)"
    r"|float (-?(?:0|[1-9][0-9]{0,16})(?:\.[0-9]{1,25})?(?:e[-+][0-9]{2,3})?))"
)


def within_args(place: tuple[str, ...]) -> tuple[str, ...] | None:
    """The rest of a place that is an `args` or lies in one. None for any other place."""
    return next((place[len(args) :] for args in _ARGS if place[: len(args)] == args), None)


def spelt(key: object) -> str | None:
    """`spelt(0)` is "!!int 0", and text stays as it is. None for what cannot be a key."""
    if isinstance(key, str):
        return key
    tag = next((tag for kind, tag in _TAGS.items() if isinstance(key, kind)), None)
    return tag and f"!!{tag} {json.dumps(key)}"


def with_spelt_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {spelt(key): with_spelt_keys(item) for key, item in value.items()}
    return [with_spelt_keys(item) for item in value] if isinstance(value, list | tuple) else value


def with_real_keys(value: Any) -> Any:
    """Undoes `with_spelt_keys`."""
    if isinstance(value, dict):
        return {_real(key): with_real_keys(item) for key, item in value.items()}
    return [with_real_keys(item) for item in value] if isinstance(value, list) else value


def _real(key: str) -> Any:
    match = _SPELT.fullmatch(key)
    return json.loads(match[match.lastindex or 0]) if match else key
