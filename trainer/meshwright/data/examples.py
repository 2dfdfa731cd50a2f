"""What a record is trained on as: a text, a text with answers in it, or token ids."""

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
    """All that comes before each is the context that serving would give it."""
    separator: str = ""
    """A character that is no part of the text. It keeps apart what would otherwise be read as a token."""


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
