"""The kinds of training example: a text, a text with answers in it, token ids, a preference or a prompt."""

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


@dataclass(frozen=True)
class Preference:
    """Each side is the prompt with one answer."""

    chosen: Transcript
    rejected: Transcript
    is_plain: bool
    """Whether they are plain texts, which get the tokenizer's start and end tokens."""


@dataclass(frozen=True)
class Question:
    """A prompt for the model to answer."""

    prompt: str | Transcript
    """Plain text, or a chat up to the end of its generation prompt."""
    record: bytes
    """The JSON of `[prompt, fields]`, for reward functions."""


class Skipped(StrEnum):
    EMPTY = "empty"
    NO_ANSWER = "with no answer"
    MARKED_AS_BAD = "marked as bad"
    EMPTY_ANSWER = "with an empty answer"
    SAME_ANSWERS = "with the same answer twice"
    NO_PROMPT = "with no prompt"


Example = str | Pair | list[Transcript] | Ids | Preference | Question | Skipped


class Unfit(Exception):
    """A record cannot be trained on. The message is a sentence about it, and its reader adds the place."""
