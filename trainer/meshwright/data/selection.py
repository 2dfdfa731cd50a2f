"""Which documents, or how much of each, go into the training rows and the held-out rows."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from meshwright.data.cache_files import Entry, read_array
from meshwright.data.packing import CHUNK, PLACED
from meshwright.data.token_parts import DOCUMENT, PROMPTED, SEQUEL
from meshwright.spec.objective import Records

CUT_SHORT = "cut short"


@dataclass(frozen=True)
class Selection:
    length: int
    """The number of tokens in a row."""
    is_held_out: bool
    """Held-out rows are not shuffled."""
    tail: float = 0.0
    """The share, at the end, that is held out. With 0, either split selects everything.

    It is a share of the tokens of documents, and of the number of pairs or prompts.
    """
    records: Records = "documents"
    positions: int | None = None
    """The most that a pair may need. They are not limited by the row, which holds both of its answers."""

    @property
    def key(self) -> tuple[Any, ...]:
        """Its part of a name in the cache."""
        return astuple(self)[:3] if self.records == "documents" else astuple(self)

    def span(self, tokens: int) -> tuple[int, int]:
        cut = tokens - round(tokens * self.tail)
        return (cut, tokens) if self.is_held_out and self.tail else (0, cut)


@dataclass(frozen=True)
class Chunk:
    """Consecutive documents of one part."""

    table: np.ndarray
    """The part's `DOCUMENT` or `PROMPTED` entries for all of them."""
    is_kept: np.ndarray
    kept: np.ndarray
    """The `PLACED` entries of the kept documents, truncated to the selection and to a row."""
    skipped: collections.Counter[str]

    @property
    def lengths(self) -> np.ndarray:
        """The kept documents' lengths in tokens, before they are truncated to a row."""
        return np.where(
            self.kept["first_answer"], self.table["length"][self.is_kept], self.kept["places"] + 1
        )


def chunks_of(parts: Sequence[Entry], selection: Selection) -> Iterator[Chunk]:
    return (_of_documents if selection.records == "documents" else _of_prompted)(parts, selection)


def prompted_tables(part: Entry) -> Iterator[np.ndarray]:
    count = part.header["documents"]
    for first in range(0, count, CHUNK):
        yield read_array(part.path, part.header["table"], PROMPTED, first, min(CHUNK, count - first))


def _of_prompted(parts: Sequence[Entry], selection: Selection) -> Iterator[Chunk]:
    """A pair or a prompt is never cut short, since its end may be what matters."""
    low, high = selection.span(sum(part.header["documents"] for part in parts))
    # A pair's last token is only a target, and takes no place in the row.
    longest, before = selection.length + (selection.records == "pairs"), 0
    for number, part in enumerate(parts):
        position = 0
        for table in prompted_tables(part):
            order, words = before + np.arange(len(table)), table["length"] + table["record_words"]
            ends = position + np.cumsum(words)
            before, position = before + len(table), int(ends[-1])
            documents = np.zeros(len(table), PLACED)
            documents["part"], documents["first_answer"] = number, table["first_answer"]
            documents["start"], documents["places"] = ends - words, table["length"] - 1
            is_chosen = (low <= order) & (order < high)
            is_beyond = is_chosen & (table["reach"] > (selection.positions or np.inf))
            is_long = is_chosen & ~is_beyond & (table["length"] > longest)
            skipped = {
                "longer than data.sequence_length": int(is_long.sum()),
                "with more tokens than the model has positions": int(is_beyond.sum()),
            }
            is_kept = is_chosen & ~is_beyond & ~is_long
            yield Chunk(table, is_kept, documents[is_kept], collections.Counter(skipped))


def _of_documents(parts: Sequence[Entry], selection: Selection) -> Iterator[Chunk]:
    low, high = selection.span(sum(part.header["tokens"] for part in parts))
    for number, part in enumerate(parts):
        position, record_start, count = 0, 0, part.header["documents"]
        for first in range(0, count, CHUNK):
            table = read_array(part.path, part.header["table"], DOCUMENT, first, min(CHUNK, count - first))
            first_answers, ends = table["first_answer"] & (SEQUEL - 1), position + np.cumsum(table["length"])
            starts, position, is_text = ends - table["length"], int(ends[-1]), first_answers == 0
            # All examples of one chat go into the same split as its first.
            origins = np.maximum.accumulate(np.where(table["first_answer"] & SEQUEL, record_start, starts))
            record_start = int(origins[-1])
            is_chosen = (origins < high) & np.where(is_text, ends > low, origins >= low)
            documents = np.zeros(len(table), PLACED)
            documents["part"], documents["first_answer"] = number, first_answers
            documents["start"] = np.where(is_text, np.maximum(starts, low), starts)
            ends = np.where(is_text, np.minimum(ends, high), np.minimum(ends, starts + selection.length + 1))
            documents["places"] = ends - documents["start"] - 1
            is_late = is_chosen & (first_answers > selection.length)
            is_kept = is_chosen & ~is_late & (documents["places"] > 0)
            skipped = {
                "with no answer within data.sequence_length": is_late,
                "of a single token": is_chosen & (table["length"] < 2),
                CUT_SHORT: is_kept & ~is_text & (table["length"] > selection.length + 1),
            }
            counts = collections.Counter({why: int(which.sum()) for why, which in skipped.items()})
            yield Chunk(table, is_kept, documents[is_kept], counts)
        low, high = low - part.header["tokens"], high - part.header["tokens"]
