"""The benchmarks' reward functions."""

from typing import Any


def letters(prompt: Any, answer: str, fields: dict[str, Any]) -> float:
    """The share of the answer's characters that are letters. Two answers rarely tie."""
    return sum(map(str.isalpha, answer)) / max(len(answer), 1)


def exact(prompt: str, answer: str, fields: dict[str, Any]) -> float:
    return float(answer == fields["solution"])
