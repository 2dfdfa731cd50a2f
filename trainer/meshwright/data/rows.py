"""Rows of tokens. Row `i` is a pure function of the content and `i`."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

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


class Rows(abc.ABC):
    length: int
    """The number of tokens in a row."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, numbers: Sequence[int]) -> list[Batch]: ...

    def __getitem__(self, number: int) -> Batch:
        if not 0 <= number < len(self):
            raise IndexError(number)
        return self.read([number])[0]


@dataclass(frozen=True)
class RandomRows(Rows):
    """Uniform tokens, for measuring speed."""

    stream: int
    count: int
    length: int
    vocab_size: int

    def __len__(self) -> int:
        return self.count

    def read(self, numbers: Sequence[int]) -> list[Batch]:
        return list(map(self._row, numbers))

    def _row(self, number: int) -> Batch:
        # NumPy keeps a bit generator's raw output the same in every version, but not its distributions.
        words = np.random.Philox(key=(self.stream << 64) + int(number)).random_raw(self.length + 1)
        tokens = (words % np.uint64(self.vocab_size)).astype(np.int32)
        ones = np.ones(self.length, np.int32)
        return Batch(
            tokens[:-1], tokens[1:], ones, np.arange(self.length, dtype=np.int32), ones.astype(np.float32)
        )
