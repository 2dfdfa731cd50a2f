"""Rows of tokens. Row `i` is a pure function of the content and `i`."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from meshwright.spec.objective import Records

MOST_GROUPS = 128
"""The most pairs in a row."""


class Batch(NamedTuple):
    """Each field is `[batch, sequence]`, or `[sequence]` for one row."""

    tokens: Any
    targets: Any
    """The token that follows each one."""
    segment_ids: Any
    """Tokens of one document share an id. Padding has 0."""
    positions: Any
    """Counts from 0 in each segment."""
    weights: Any
    """How much each target counts, in f32. It is 0 for padding and for prompts."""

    @classmethod
    def padding(cls, length: int) -> "Batch":
        return cls(*np.zeros((4, length), np.int32), np.zeros(length, np.float32))  # type: ignore[call-arg]


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt for the model to answer, with its record."""

    tokens: np.ndarray
    prompt: str | list[dict[str, Any]]
    """A text or messages, as the record has it."""
    fields: dict[str, Any]
    """The record's other fields, as JSON values."""


def put_pair(row: Batch, at: int, segment: int, ids: np.ndarray, chosen: int, rejected: int) -> slice:
    """Lays a pair into `row` from place `at`, all but its weights, and returns its places.

    `ids` has the prompt and then both answers, which begin at the indices `chosen` and `rejected`.
    """
    span, positions = slice(at, at + len(ids) - 1), np.arange(len(ids) - 1)
    positions[rejected - 1 :] -= rejected - chosen
    row.tokens[span], row.targets[span] = ids[:-1], ids[1:]
    row.tokens[at + rejected - 1] = ids[chosen - 1]
    row.segment_ids[span], row.positions[span] = segment, positions
    return span


def prompt_row(ids: np.ndarray, length: int) -> Batch:
    row, count = Batch.padding(length), len(ids)
    row.tokens[:count], row.targets[: count - 1] = ids, ids[1:]
    row.segment_ids[:count], row.positions[:count] = 1, np.arange(count)
    return row


class Rows(abc.ABC):
    length: int
    """The number of tokens in a row."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, numbers: Sequence[int]) -> list[Batch]: ...

    @abc.abstractmethod
    def prompts(self, numbers: Sequence[int]) -> list[Prompt | None]:
        """For rows that are prompts. A number past the end gives None."""

    def __getitem__(self, number: int) -> Batch:
        if not 0 <= number < len(self):
            raise IndexError(number)
        return self.read([number])[0]


@dataclass(frozen=True)
class RandomRows(Rows):
    """Uniform tokens, for measuring speed. A row is one document, pair or prompt of its full length."""

    stream: int
    count: int
    length: int
    vocab_size: int
    records: Records = "documents"

    def __len__(self) -> int:
        return self.count

    def read(self, numbers: Sequence[int]) -> list[Batch]:
        return list(map(self._row, numbers))

    def prompts(self, numbers: Sequence[int]) -> list[Prompt | None]:
        return [Prompt(self._tokens(n)[:-1], "", {}) if n < self.count else None for n in numbers]

    @property
    def answer_length(self) -> int:
        """The tokens in each answer of a pair. The prompt has the rest of the row."""
        return max(self.length // 4, 1)

    def _tokens(self, number: int) -> np.ndarray:
        # NumPy keeps a bit generator's raw output the same in every version, but not its distributions.
        words = np.random.Philox(key=(self.stream << 64) + int(number)).random_raw(self.length + 1)
        return (words % np.uint64(self.vocab_size)).astype(np.int32)

    def _row(self, number: int) -> Batch:
        tokens = self._tokens(number)
        if self.records == "prompts":
            return prompt_row(tokens[:-1], self.length)
        if self.records == "pairs":
            row, chosen = Batch.padding(self.length), len(tokens) - 2 * self.answer_length
            put_pair(row, 0, 1, tokens, chosen, chosen + self.answer_length)
            row.weights[chosen - 1 :] = 1
            return row
        ones = np.ones(self.length, np.int32)
        return Batch(
            tokens[:-1], tokens[1:], ones, np.arange(self.length, dtype=np.int32), ones.astype(np.float32)
        )
