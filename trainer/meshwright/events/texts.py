"""The text in events, and how much of it a job's log keeps."""

import dataclasses
from collections.abc import Callable
from typing import Any

LONGEST_LINE = 16 * 1024
MOST_LOG_BYTES = 32 * 2**20
LINE_OVERHEAD_BYTES = 64
"""Added to each line's size, so that empty lines count toward `MOST_LOG_BYTES` too."""

_ROOM_FOR_A_NOTE = 64


def clip(text: str, dropped: int = 0) -> str:
    """At most `LONGEST_LINE` characters. `dropped` counts those that the caller has cut off already."""
    if len(text) <= LONGEST_LINE and not dropped:
        return text
    kept = text[: LONGEST_LINE - _ROOM_FOR_A_NOTE]
    return f"{kept} [{dropped + len(text) - len(kept):,} more characters were dropped]"


def encodable(text: str) -> str:
    """Escapes lone surrogates. File names may hold them, and so may specs and messages."""
    return text.encode(errors="backslashreplace").decode()


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """A copy of JSON's types and dataclasses, with `change` applied to each text in them, keys included."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{name: map_texts(change, x) for name, x in vars(value).items()})
    if isinstance(value, dict):
        return {map_texts(change, key): map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
