"""The kinds of training example: a text, a text with answers in it, or token ids."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

Span = tuple[int, int]


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Transcript:
    """What a chat template has rendered, with its own special tokens."""

    text: str
    answers: list[Span]
    """Ranges of characters. The text before each answer is the context that serving would give it."""
    separator: str = ""
    """A character inserted into text that spells a special token, so that it is tokenized as plain text."""


@dataclass(frozen=True)
class Ids:
    tokens: np.ndarray
    is_trained: np.ndarray | None = None


class Skipped(StrEnum):
    EMPTY = "empty"
    NO_ANSWER = "with no answer"
    MARKED_AS_BAD = "marked as bad"


Example = str | Pair | list[Transcript] | Ids | Skipped


class Unfit(Exception):
    """A record cannot be trained on. The message is a sentence about it, and its reader adds the place."""
