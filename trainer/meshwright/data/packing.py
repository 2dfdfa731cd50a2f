"""Packs documents into rows. A document of n tokens fills n - 1 places, one for each next-token target."""

import bisect
from collections.abc import Iterator

import numpy as np
from numpy.lib.recfunctions import require_fields

PLACED = np.dtype([("part", "<i4"), ("first_answer", "<u4"), ("start", "<i8"), ("places", "<i8")])
"""A document's location: its part, its first token there, and how many places it fills."""

PIECE = np.dtype([("part", "<i4"), ("places", "<i4"), ("start", "<i8")])

Rows = tuple[np.ndarray, np.ndarray]
"""Packed rows: their pieces, each a stretch of one document, and the number of pieces in each row."""

CHUNK = 2**14


def permuted(indices: np.ndarray, count: int) -> np.ndarray:
    """A fixed shuffle of `range(count)` that needs no table: a Feistel network, repeated until in range."""
    half = np.uint64((max(count - 1, 1).bit_length() + 1) // 2)
    low = (np.uint64(1) << half) - np.uint64(1)
    values, pending = indices.astype(np.uint64), np.arange(len(indices))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & low
        for key in range(1, 7):
            mixed = (right + np.uint64(key << 40)) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & low)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


class Packer:
    """Plain texts continue from row to row. A document with answers stays in one row, with its prompts."""

    def __init__(self, length: int, least: int = 1) -> None:
        """A document with answers is charged at least `least` places, which limits how many share a row."""
        self._length, self._least = length, least
        self._unfinished = np.zeros(0, PLACED)

    def add(self, documents: np.ndarray) -> Iterator[Rows]:
        """Yields the rows that these documents complete. A document with answers must fit in one row."""
        is_text = documents["first_answer"] == 0
        if not is_text.all():
            yield self._fitted(documents[~is_text])
        texts, length = np.concatenate([self._unfinished, documents[is_text]]), self._length
        ends = np.cumsum(texts["places"])
        total = int(ends[-1]) if len(ends) else 0
        full = total // length * length
        for start in range(0, full, CHUNK * length):
            yield self._cut(texts, ends, start, min(start + CHUNK * length, full))
        pieces = self._cut(texts, ends, full, total)[0] if total > full else np.zeros(0, PIECE)
        self._unfinished = require_fields(pieces, PLACED)

    def finish(self) -> Iterator[Rows]:
        if len(self._unfinished):
            yield require_fields(self._unfinished, PIECE), np.array([len(self._unfinished)])

    def _cut(self, texts: np.ndarray, ends: np.ndarray, start: int, end: int) -> Rows:
        rows = np.append(np.arange(start, end, self._length), end)
        edges = np.union1d(rows, ends[(ends > start) & (ends < end)])
        index = np.searchsorted(ends, edges[:-1], side="right")
        chosen = texts[index]
        chosen["start"] += edges[:-1] - (ends[index] - chosen["places"])
        chosen["places"] = np.diff(edges)
        return require_fields(chosen, PIECE), np.diff(np.searchsorted(edges, rows))

    def _fitted(self, documents: np.ndarray) -> Rows:
        """Best-fit decreasing: longest first, each document goes into the row that it fills best."""
        documents = documents[np.argsort(-documents["places"], kind="stable")]
        gaps: list[tuple[int, int]] = []
        rows, count = [], 0
        for places in documents["places"].clip(min=self._least).tolist():
            if (best := bisect.bisect_left(gaps, (places, 0))) < len(gaps):
                gap, row = gaps.pop(best)
            else:
                gap, row, count = self._length, count, count + 1
            rows.append(row)
            bisect.insort(gaps, (gap - places, row))
        return require_fields(documents[np.argsort(rows, kind="stable")], PIECE), np.bincount(rows)
