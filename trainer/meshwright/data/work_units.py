"""Units of tokenizing work: several small text files, one file, or a span of one. Each makes one part."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright.data import json_records, spreadsheets, tables, token_ids
from meshwright.data.digests import digest
from meshwright.data.encoding import Encoder
from meshwright.data.files import DAMAGE, BadRecord, DataFile
from meshwright.data.prompted_tokens import PromptedEncoder
from meshwright.data.records import Examples
from meshwright.data.text import read_text
from meshwright.data.token_parts import PartWriter, writing_part
from meshwright.hub.tokenizer import Tokenizer
from meshwright.spec import InputError
from meshwright.storage import Location
from meshwright.storage.formats import may_hide_records
from meshwright.storage.threads import in_parallel

UNIT_BYTES = 2**25
_MOST_FILES = 1000
_NEEDS_RECORDS = {
    "pairs": "this has no records, and the objective needs pairs. Use JSON Lines, CSV or Parquet with the "
    "fields prompt, chosen and rejected, or set objective.kind to next_token.",
    "prompts": "this has no records, and the objective needs prompts. Use JSON Lines, CSV or Parquet with "
    "the field prompt, or set objective.kind to next_token.",
}


@dataclass(frozen=True)
class Settings:
    key: str
    """The job's key that errors name, such as `data.train`."""
    tokenizer: Tokenizer
    vocab_size: int
    folder: Location

    def digest_of(self, file: DataFile, content: str) -> str:
        """A digest of everything that determines a file's tokens."""
        is_wide = file.format == "bin" and self.vocab_size > 2**16
        return digest(content, file.format, file.options.key, is_wide, self.tokenizer.digest)


@dataclass(frozen=True)
class WorkUnit:
    name: str
    files: tuple[DataFile, ...]
    bytes: int
    span: tuple[int, int] | None = None
    """For part of a file: a range of bytes in JSON Lines, or of row groups in Parquet."""


def units_of(settings: Settings, files: Sequence[DataFile], digests: Sequence[str]) -> list[WorkUnit]:
    def spans_of(file: DataFile) -> list[tuple[int, int]]:
        with _naming(settings.key, file, None):
            return _spans(file) if file.size > UNIT_BYTES else []

    units: list[WorkUnit] = []
    for file, name, spans in zip(files, digests, in_parallel(spans_of, files), strict=True):
        last = units[-1] if units and file.format == units[-1].files[0].format == "text" else None
        if spans:
            units += [WorkUnit(digest(name, span), (file,), file.size // len(spans), span) for span in spans]
        elif last and last.bytes + file.size <= UNIT_BYTES and len(last.files) < _MOST_FILES:
            units[-1] = WorkUnit(digest(last.name, name), (*last.files, file), last.bytes + file.size)
        else:
            units.append(WorkUnit(name, (file,), file.size))
    return units


def tokenize(settings: Settings, unit: WorkUnit, advance: Callable[[int], None]) -> None:
    with writing_part(settings.folder / unit.name) as part:
        kind = unit.files[0].options.records
        encoder = (Encoder if kind == "documents" else PromptedEncoder)(settings.tokenizer, part)
        for file in unit.files:
            with _naming(settings.key, file, unit.span):
                if isinstance(encoder, PromptedEncoder) and file.format in ("text", "npy", "bin"):
                    raise BadRecord(0, _NEEDS_RECORDS[kind])
                if isinstance(encoder, Encoder) and file.format == "text":
                    encoder.add_text(read_text(_plain(file, file.open(advance))))
                elif file.format in ("npy", "bin"):
                    _copy_ids(settings, file, file.open(advance), part)
                else:
                    records = _records(file, unit.span, advance, part)
                    examples = Examples(settings.tokenizer, file.options, part.remarks)
                    for number, example in examples.of(records):
                        if not encoder.add(example):
                            raise BadRecord(
                                number, "this is no text, and earlier records are. Split the file."
                            )
                if file.has_changed():
                    raise BadRecord(0, "it changed while it was read. Start again once it is written.")
        encoder.flush()


def _spans(file: DataFile) -> list[tuple[int, int]]:
    if file.format == "json" and json_records.is_lines(file.read_range(0, 2**20)):
        count = -(-file.size // UNIT_BYTES)
        return [(file.size * i // count, file.size * (i + 1) // count) for i in range(count)]
    spans, first, held = [], 0, 0
    sizes = tables.group_sizes(file) if file.format == "parquet" else []
    for end, size in enumerate(sizes, 1):
        if (held := held + size) >= UNIT_BYTES or end == len(sizes):
            spans.append((first, end))
            first, held = end, 0
    return spans


def _records(
    file: DataFile, span: tuple[int, int] | None, advance: Callable[[int], None], part: PartWriter
) -> Iterator[tuple[int, Any]]:
    if file.format == "parquet":
        return tables.read_parquet(file, span, advance)
    if file.format == "arrow":
        return tables.read_arrow(file, advance)
    stream = file.open(advance)
    if file.format == "csv":
        return spreadsheets.read_sheet(stream, file.options, part.remarks)
    if span or json_records.is_lines(stream.peek(2**20)):
        return json_records.read_lines(stream, span)
    return json_records.read_values(stream)


def _plain(file: DataFile, stream: io.BufferedReader) -> io.BufferedReader:
    head = stream.peek(2**12)
    if may_hide_records(file.path.name) and json_records.is_lines(head) and b'":' in head[:200]:
        raise BadRecord(0, "this looks like JSON Lines. Name it .jsonl, or .txt to train on it as it is.")
    return stream


def _copy_ids(settings: Settings, file: DataFile, stream: io.BufferedReader, part: PartWriter) -> None:
    end = next(iter(settings.tokenizer.around[1]), None)
    if file.format == "npy":
        blocks = token_ids.read_npy(stream, end)
    else:
        blocks = token_ids.read_bin(stream, end, settings.vocab_size)
    for tokens, ends in blocks:
        part.dtype, part.has_ids = np.dtype("<u2" if tokens.itemsize <= 2 else "<u4"), True
        part.write([tokens], ends.tolist())


@contextlib.contextmanager
def _naming(key: str, file: DataFile, span: tuple[int, int] | None) -> Iterator[None]:
    try:
        yield
    except BadRecord as error:
        number = error.number
        if span and span[0] and file.format == "json":
            number += 1
            for start in range(0, span[0] - 1, UNIT_BYTES):
                number += file.read_range(start, min(UNIT_BYTES, span[0] - 1 - start)).count(b"\n")
        noun = "row" if file.format in ("parquet", "arrow") else "line"
        place = f", {noun} {number}" if error.number else ""
        raise InputError(f"{key}: {file.path}{place}: {error.problem}") from None
    except (*DAMAGE, OSError) as error:
        if getattr(error, "errno", None) is not None:
            raise
        raise InputError(f"{key}: {file.path} is damaged or cut short: {error}") from None
