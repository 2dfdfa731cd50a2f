"""Writes a corpus's index: the pieces of all rows, each row's first piece, and the list of parts."""

import hashlib
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
from numpy.lib.recfunctions import require_fields

from meshwright.data.cache_files import HEADER_BYTES, Entry, read_array, writing
from meshwright.data.packing import CHUNK, PIECE, PLACED, Packer, Rows, permuted
from meshwright.data.rows import MOST_GROUPS
from meshwright.data.selection import Chunk, Selection, chunks_of
from meshwright.data.token_parts import UNTRAINED
from meshwright.hub.tokenizer import Tokenizer
from meshwright.storage import Location


def write_index(path: Location, parts: Sequence[Entry], selection: Selection, tokenizer: Tokenizer) -> None:
    """Packs the selected documents into rows. One chunk is in memory, and the rest in temporary files."""
    skipped, remarks = Counter[str](), Counter[str]()
    lengths = Counter[int]()
    if not (selection.is_held_out and selection.tail):  # The training index of the same parts counts these.
        for part in parts:
            skipped.update(part.header["skipped"])
            remarks.update(part.header["remarks"])
    fingerprint, has_ids = hashlib.sha256(), any(part.header["has_ids"] for part in parts)
    has_documents = selection.records == "documents"
    is_measured = has_documents and selection.is_held_out and not (has_ids and tokenizer.is_bytes)
    byte_lengths = tokenizer.byte_lengths() if is_measured else None
    places = targets = target_bytes = prompt_tokens = 0
    with (
        writing(path) as (file, header),
        tempfile.TemporaryFile() as table,
        tempfile.TemporaryFile() as starts,
    ):
        for chunk in chunks_of(parts, selection):
            fingerprint.update(chunk.table.tobytes())
            documents = chunk.kept
            table.write((_with_records(chunk) if selection.records == "prompts" else documents).tobytes())
            skipped.update(chunk.skipped)
            lengths.update(chunk.lengths.tolist())
            places += int(documents["places"].sum())
            if not has_documents:
                targets += int(chunk.table["trained"][chunk.is_kept].sum())
                prompt_tokens += int(documents["first_answer"].sum())
                continue
            if not (len(documents) and (is_measured or documents["first_answer"].any())):
                targets += int(documents["places"].sum())
                continue
            for ids in _targets(parts[documents["part"][0]], documents):
                targets += len(ids)
                if byte_lengths is not None:
                    target_bytes += int(byte_lengths[ids[ids < len(byte_lengths)]].sum())
        pieces = rows = 0
        starts.write(np.zeros(1, "<i8").tobytes())
        for chosen, counts in _packed(table, selection):
            file.write(chosen.tobytes())
            starts.write((pieces + np.cumsum(counts, dtype="<i8")).tobytes())
            pieces, rows = pieces + len(chosen), rows + len(counts)
        header.update(pieces=HEADER_BYTES, starts=file.tell(), rows=rows)
        starts.seek(0)
        shutil.copyfileobj(starts, file)
        header.update(
            {name: sum(part.header[name] for part in parts) for name in ("tokens", "documents")},
            parts=file.tell(),
            highest=max(part.header["highest"] for part in parts),
            fingerprint=fingerprint.hexdigest()[:16],
            skipped=+skipped,
            remarks=remarks,
            kept=lengths.total(),
            places=places,
            lengths=_percentiles(lengths),
            targets=targets,
            target_bytes=target_bytes,
        )
        if not has_documents:
            header.update(records=selection.records, prompt_tokens=prompt_tokens)
        file.write(json.dumps([(part.path.name, part.header["dtype"]) for part in parts]).encode())


def _percentiles(counts: Counter[int]) -> dict[str, int]:
    if not counts:
        return {}
    values = sorted(counts)
    reached = np.cumsum([counts[value] for value in values])
    shares = {"shortest": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}
    return {name: values[np.searchsorted(reached, share * reached[-1])] for name, share in shares.items()}


def _targets(part: Entry, documents: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the target tokens of `documents`, which must be consecutive in one part."""
    firsts, ends = documents["start"] + 1, documents["start"] + 1 + documents["places"]
    dtype, block = np.dtype(part.header["dtype"]), 2**20
    for start in range(int(firsts[0]), int(ends[-1]), block):
        offsets = np.arange(start, min(start + block, int(ends[-1])))
        ids = read_array(part.path, HEADER_BYTES, dtype, start, len(offsets)).astype(np.int64)
        yield ids[(offsets >= firsts[np.searchsorted(ends, offsets, side="right")]) & (ids < UNTRAINED)]


def _with_records(chunk: Chunk) -> np.ndarray:
    """Two pieces for each prompt: its tokens, and its record."""
    tokens, records = chunk.kept, chunk.kept.copy()
    records["start"] += tokens["places"] + 1
    records["places"] = chunk.table["record_words"][chunk.is_kept] - 1
    return np.stack([tokens, records], axis=1)


def _packed(table: BinaryIO, selection: Selection) -> Iterator[Rows]:
    least = -(-selection.length // MOST_GROUPS) if selection.records == "pairs" else 1
    count, packer = table.tell() // PLACED.itemsize, Packer(selection.length, least)
    table.flush()
    documents = np.memmap(table, PLACED, "r") if count else np.zeros(0, PLACED)
    if selection.records == "prompts":
        for first in range(0, count, 2 * CHUNK):
            pieces = require_fields(np.asarray(documents[first : first + 2 * CHUNK]), PIECE)
            yield pieces, np.full(len(pieces) // 2, 2)
        return
    for first in range(0, count, CHUNK):
        order = np.arange(first, min(first + CHUNK, count))
        if not selection.is_held_out:
            order = permuted(order, count)
        yield from packer.add(np.asarray(documents[order]))
    yield from packer.finish()
