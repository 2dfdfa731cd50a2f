"""Reward functions. Each gets the prompt, the answer and the record's other fields."""

import re
from typing import Any


def correct(prompt: Any, answer: str, fields: dict[str, Any]) -> float:
    """1 if the answer's last number is the record's `total`."""
    return float(re.findall(r"\d+", answer)[-1:] == [str(fields["total"])])


def brief(prompt: Any, answer: str, fields: dict[str, Any]) -> float:
    """1 for a single word, and less for more."""
    return 1 / max(len(answer.split()), 1)
