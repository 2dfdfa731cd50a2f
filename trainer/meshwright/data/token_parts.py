"""Writes a part: a cache file with the concatenated tokens of some documents, and then a table of them."""

import collections
import contextlib
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from meshwright.data.cache_files import writing
from meshwright.storage import Location

DOCUMENT = np.dtype([("length", "<i8"), ("first_answer", "<u4"), ("crc", "<u4")])
"""`first_answer` is the index of the first token that is trained on. It is 0 for plain text."""

SEQUEL = 1 << 31
"""Set in the `first_answer` of a document that comes from the same chat as the one before it."""

UNTRAINED = 1 << 31
"""Set in a token that is not a target."""

BEGINS_ANSWER = 1 << 30
"""A pair is stored as its prompt, its chosen answer and its rejected one. This marks each answer's start."""

PROMPTED = np.dtype(
    [*DOCUMENT.descr, ("reach", "<i8"), ("trained", "<i8"), ("record_words", "<u4"), ("record_crc", "<u4")]
)
"""The table's entry for a pair or a prompt, whose `first_answer` is the number of tokens in the prompt.

`reach` is the number of positions that it needs. A prompt's tokens are followed by its record's JSON, which
is filled up with spaces to `record_words` words of the tokens' size.
"""


class PartWriter:
    def __init__(self, tokens: BinaryIO, table: BinaryIO) -> None:
        self._tokens, self._table = tokens, table
        self.dtype: np.dtype | None = None
        """To be set before the first tokens are written."""
        self.skipped = collections.Counter[str]()
        self.remarks = collections.Counter[str]()
        self.has_ids = False
        self.documents = self.count = self.highest = 0
        self.longest = 0
        """The length in tokens of the longest document with answers."""
        self._length = self._crc = 0

    def write(
        self, arrays: Sequence[np.ndarray], ends: Sequence[int], first_answers: Sequence[int] = ()
    ) -> None:
        """Appends tokens. Documents end at the offsets `ends`, and any later tokens begin the next one."""
        tokens = np.concatenate(arrays, dtype=self.dtype, casting="unsafe")
        view, start, table = memoryview(tokens), 0, np.zeros(len(ends), DOCUMENT)
        crcs = []
        for end in ends:
            crcs.append(zlib.crc32(view[start:end], self._crc))
            start, self._crc = end, 0
        self._crc = zlib.crc32(view[start:], self._crc)
        table["length"] = np.diff(np.array([-self._length, *ends]))
        table["crc"], table["first_answer"] = crcs, first_answers or 0
        self.longest = max(self.longest, int(table["length"][table["first_answer"] > 0].max(initial=0)))
        self._length = len(tokens) - start + (0 if len(ends) else self._length)
        self._tokens.write(view)
        self._table.write(table.tobytes())
        self.documents, self.count = self.documents + len(ends), self.count + len(tokens)
        ids = tokens & np.uint32(UNTRAINED - 1) if first_answers else tokens
        self.highest = max(self.highest, int(ids.max(initial=0)))

    def write_prompted(
        self, tokens: np.ndarray, prompt: int, reach: int, trained: int, record: bytes = b""
    ) -> None:
        """Appends a pair or a prompt. A part that holds those holds no documents."""
        self.dtype = np.dtype("<u4")
        stored, record = tokens.astype(self.dtype), record + b" " * (-len(record) % self.dtype.itemsize)
        words = len(record) // self.dtype.itemsize
        entry = (len(stored), prompt, zlib.crc32(stored.data), reach, trained, words, zlib.crc32(record))
        self._tokens.write(stored.tobytes() + record)
        self._table.write(np.array([entry], PROMPTED).tobytes())
        self.documents, self.count = self.documents + 1, self.count + len(stored)
        self.highest = max(self.highest, int((stored & np.uint32(BEGINS_ANSWER - 1)).max()))

    def end_document(self) -> None:
        if self._length:
            self.write([np.zeros(0, self.dtype)], [0])


@contextlib.contextmanager
def writing_part(path: Location) -> Iterator[PartWriter]:
    with writing(path) as (file, header), tempfile.TemporaryFile() as table:
        yield (part := PartWriter(file, table))
        part.end_document()
        header.update(
            table=file.tell(),
            dtype=(part.dtype or np.dtype("u1")).str,
            tokens=part.count,
            documents=part.documents,
            highest=part.highest,
            has_ids=part.has_ids,
            longest=part.longest,
            skipped=part.skipped,
            remarks=+part.remarks,
        )
        table.seek(0)
        shutil.copyfileobj(table, file)
