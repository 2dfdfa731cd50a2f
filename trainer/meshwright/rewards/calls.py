"""What a scorer and its processes send each other."""

import re
import signal
from dataclasses import dataclass
from typing import Any

SHOW_STACK = signal.SIGUSR2
"""Makes a reward process print where its threads are, and end."""

_LONGEST_EXCERPT = 160


@dataclass(frozen=True)
class Sample:
    """One answer to score."""

    prompt: str | list[dict[str, Any]]
    answer: str
    fields: dict[str, Any]
    """The record's other fields."""
    seed: int
    """For `random` and NumPy's global generator."""
    label: str
    """Which sample it is, such as "answer 3 to row 17 at step 40"."""


@dataclass(frozen=True)
class Fault:
    """Why a function was not imported, or gave no score."""

    what: str
    """What the function did, such as "raised an error"."""
    detail: str = ""
    traceback: str = ""


def excerpt(text: str) -> str:
    """The start of a text. The cut is not inside a word, since only a whole secret is sure to be redacted."""
    if len(text) <= _LONGEST_EXCERPT:
        return text
    start = text[:_LONGEST_EXCERPT]
    return f"{re.sub('[!-~]+$', '', start) or start}[...]"
