"""Rows of tokens. Row `i` is a pure function of the content and `i`."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from meshwright.data.corpus import Corpus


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
    """How much each target counts, in f32. It is 0 for padding, and where the next document begins."""

    @classmethod
    def padding(cls, length: int) -> "Batch":
        zeros = np.zeros(length, np.int32)
        return cls(zeros, zeros, zeros, zeros, zeros.astype(np.float32))


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Batch: ...


@dataclass(frozen=True)
class PackedRows:
    """The tokens from `start` to `end`, cut into rows. The last row is padded."""

    corpus: Corpus
    start: int
    end: int
    length: int

    def __len__(self) -> int:
        return max(-(-(self.end - self.start - 1) // self.length), 0)

    def __getitem__(self, index: int) -> Batch:
        first = self.start + index * self.length
        offsets = np.arange(first, first + self.length + 1)
        is_real = offsets < self.end
        tokens = np.where(is_real, self.corpus.tokens[np.minimum(offsets, self.end - 1)], 0).astype(np.int32)
        documents = np.searchsorted(self.corpus.starts, offsets, side="right") - 1
        segment_ids = np.where(is_real, documents - documents[0] + 1, 0).astype(np.int32)
        positions = np.where(is_real, offsets - np.maximum(self.corpus.starts[documents], first), 0)
        weights = is_real[1:] & (segment_ids[1:] == segment_ids[:-1])
        return Batch(
            tokens[:-1],
            tokens[1:],
            segment_ids[:-1],
            positions[:-1].astype(np.int32),
            weights.astype(np.float32),
        )


@dataclass(frozen=True)
class RandomRows:
    """Uniform tokens, for measuring speed."""

    stream: int
    count: int
    length: int
    vocab_size: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Batch:
        # NumPy keeps a bit generator's raw output the same in every version, but not its distributions.
        words = np.random.Philox(key=(self.stream << 64) + int(index)).random_raw(self.length + 1)
        tokens = (words % np.uint64(self.vocab_size)).astype(np.int32)
        ones = np.ones(self.length, np.int32)
        return Batch(
            tokens[:-1], tokens[1:], ones, np.arange(self.length, dtype=np.int32), ones.astype(np.float32)
        )
