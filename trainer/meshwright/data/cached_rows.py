"""Reads rows from the data cache. A row takes three reads: its offsets, its list of pieces, and their tokens.

Each read is made for many rows at once. The first two need no request once the index is in memory.
"""

import bisect
import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from meshwright.data.cache_files import HEADER_BYTES, Entry
from meshwright.data.packing import PIECE
from meshwright.data.ranges import Range
from meshwright.data.rate_limit import RateLimiter
from meshwright.data.reader import Pending, Reader
from meshwright.data.rows import Batch, Prompt, Rows, prompt_row, put_pair
from meshwright.data.token_parts import BEGINS_ANSWER, UNTRAINED
from meshwright.spec.objective import Records
from meshwright.storage import Location

_INDEX_BYTES = 2**29
"""The most index bytes that a host keeps in memory for one split. Every attempt has to read them."""
_BLOCK_BYTES = 2**23


@dataclass(eq=False)
class _Section:
    """An array in an index's file."""

    span: Range
    dtype: np.dtype
    held: np.ndarray | None = None

    @property
    def size(self) -> int:
        return self.span.end - self.span.start

    def range_of(self, first: int, end: int) -> Range:
        path, offset, _ = self.span
        return Range(path, offset + first * self.dtype.itemsize, offset + end * self.dtype.itemsize)

    def blocks(self) -> list[Range]:
        path, start, end = self.span
        return [Range(path, at, min(at + _BLOCK_BYTES, end)) for at in range(start, end, _BLOCK_BYTES)]


class Source:
    """The rows of one index. `parts` has the path of each part, and the type of its tokens."""

    def __init__(self, index: Entry, parts: Sequence[tuple[Location, np.dtype]]) -> None:
        offsets, self.rows, self.parts = index.header, index.header["rows"], parts
        self.records: Records = index.header.get("records", "documents")
        self.pieces = _Section(Range(index.path, offsets["pieces"], offsets["starts"]), PIECE)
        self.starts = _Section(Range(index.path, offsets["starts"], offsets["parts"]), np.dtype("<i8"))


@dataclass(frozen=True)
class RequestedRows:
    """Rows whose tokens have been requested. Each may be taken once, by its position in the request."""

    length: int
    tokens: Pending
    dtypes: list[np.dtype]
    """The dtype of each piece's tokens."""
    starts: list[int]
    """The index of each row's first piece, followed by the total number of pieces."""
    records: Records

    def __len__(self) -> int:
        return len(self.starts) - 1

    def are_ready(self, first: int, end: int) -> bool:
        return all(map(self.tokens.is_ready, range(self.starts[first], self.starts[end])))

    def take(self, place: int) -> Batch:
        row, at, pieces = Batch.padding(self.length), 0, self.pieces(place)
        if self.records == "prompts" and pieces:
            return prompt_row(pieces[0], self.length)
        for segment, piece in enumerate(pieces, 1):
            if self.records == "pairs":
                chosen, rejected = np.flatnonzero(piece & BEGINS_ANSWER).tolist()
                span = put_pair(row, at, segment, piece & (BEGINS_ANSWER - 1), chosen, rejected)
                row.weights[span], at = piece[1:] < UNTRAINED, span.stop
                continue
            ids, span = piece & (UNTRAINED - 1), slice(at, at := at + len(piece) - 1)
            row.tokens[span], row.targets[span], row.weights[span] = ids[:-1], ids[1:], piece[1:] < UNTRAINED
            row.segment_ids[span], row.positions[span] = segment, np.arange(len(piece) - 1)
        return row

    def take_prompt(self, place: int) -> Prompt | None:
        if not (pieces := self.pieces(place)):
            return None
        tokens, record = pieces
        return Prompt(tokens.astype(np.int32), *json.loads(record.astype("<u4").tobytes()))

    def pieces(self, place: int) -> list[np.ndarray]:
        indices = range(self.starts[place], self.starts[place + 1])
        return [np.frombuffer(self.tokens.take(at), self.dtypes[at]).astype(np.int64) for at in indices]


class CachedRows(Rows):
    """The concatenated rows of several sources."""

    def __init__(self, sources: Sequence[Source], length: int) -> None:
        self.length, self._sources = length, sources
        self.records, self._limiter = sources[0].records, RateLimiter()
        self._starts = [0, *itertools.accumulate(source.rows for source in sources)]
        self._sections = [section for source in sources for section in (source.starts, source.pieces)]

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def holds_index(self) -> bool:
        return all(section.held is not None for section in self._sections)

    def hold_index(self, limiter: RateLimiter) -> None:
        """Reads as much of the index into memory as is allowed, the smallest arrays first."""
        self._limiter = limiter
        sections = sorted(self._sections, key=lambda section: section.size)
        count = bisect.bisect(list(itertools.accumulate(each.size for each in sections)), _INDEX_BYTES)
        wanted = [section for section in sections[:count] if section.held is None]
        with _reading_now(limiter) as reader:
            pending = reader.request([block for section in wanted for block in section.blocks()])
            indices = itertools.count()
            for section in wanted:
                content = np.empty(section.size, np.uint8)
                for at in range(0, section.size, _BLOCK_BYTES):
                    content[at : at + _BLOCK_BYTES] = np.frombuffer(pending.take(next(indices)), np.uint8)
                section.held = content.view(section.dtype)

    def read(self, numbers: Sequence[int]) -> list[Batch]:
        with _reading_now(RateLimiter()) as reader:
            return list(map(self.request(numbers, reader).take, range(len(numbers))))

    def prompts(self, numbers: Sequence[int]) -> list[Prompt | None]:
        """A prompt's record lies right after its tokens, so one request fetches both."""
        assert self.records == "prompts"
        with _reading_now(self._limiter) as reader:
            return list(map(self.request(numbers, reader, True).take_prompt, range(len(numbers))))

    def request(self, numbers: Sequence[int], reader: Reader, with_records: bool = False) -> RequestedRows:
        """Starts reading rows. It blocks only to read an index. A number past the end gives padding."""
        owners = {n: bisect.bisect(self._starts, n) - 1 for n in numbers if n < len(self)}
        located = [(self._sources[owner], n - self._starts[owner]) for n, owner in owners.items()]
        bounds = _look_up([(source.starts, row, row + 2) for source, row in located], reader)
        spans = [(source.pieces, low, high) for (source, _), (low, high) in zip(located, bounds, strict=True)]
        pieces = dict(zip(owners, _look_up(spans, reader), strict=True))
        ranges, dtypes, starts = [], [], [0]
        wanted = 1 if self.records == "prompts" and not with_records else None
        for number in numbers:
            for part, places, start in pieces.get(number, [])[:wanted]:
                path, dtype = self._sources[owners[number]].parts[part]
                offset = HEADER_BYTES + start * dtype.itemsize
                ranges.append(Range(path, offset, offset + (places + 1) * dtype.itemsize))
                dtypes.append(dtype)
            starts.append(len(ranges))
        return RequestedRows(self.length, reader.request(ranges), dtypes, starts, self.records)


def _look_up(slices: Sequence[tuple[_Section, int, int]], reader: Reader) -> list[list]:
    """Reads slices of the index, from memory where possible. Each is `(section, first, end)`."""
    missing = [section.range_of(first, end) for section, first, end in slices if section.held is None]
    fetched = map(reader.request(missing).take, itertools.count())
    return [
        (np.frombuffer(next(fetched), each.dtype) if each.held is None else each.held[first:end]).tolist()
        for each, first, end in slices
    ]


@contextlib.contextmanager
def _reading_now(limiter: RateLimiter) -> Iterator[Reader]:
    with contextlib.closing(Reader(limiter)) as reader, reader.waiting():
        yield reader
