"""The rows of a CSV or TSV file, as spreadsheets save them.

Python's reader is used, and not PyArrow's, which lets a stray quote swallow the rows after it with no error.
"""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from meshwright.data import json_records
from meshwright.data.examples import Unfit
from meshwright.data.field_values import from_json, spells_messages
from meshwright.data.files import BadRecord, RecordOptions
from meshwright.data.record_kinds import Layout, layout_of
from meshwright.data.text import read_text

Row = dict[str, Any]

NO_RECORDS = "Lines that stand above a spreadsheet's header or repeat it, which are passed over"

_IDS = re.compile(r"\[\s*\d+(?:[,\s]+\d+)++\s*\]")
_DELIMITERS = (",", ";", "\t")
_NO_DELIMITER = "\0"
_MOST_LINES_ABOVE_HEADER = 10


def read_sheet(
    stream: io.BufferedReader, options: RecordOptions, remarks: collections.Counter[str]
) -> Iterator[tuple[int, Row]]:
    """Yields each row with the number of the line on which it begins. An empty cell is None."""
    lines = _lines(stream)
    head = list(itertools.islice(lines, _MOST_LINES_ABOVE_HEADER + 1))
    above, delimiter, layout = _header(head, options)
    remarks[NO_RECORDS] += sum(bool(line.strip(",;\t\n ")) for line in head[:above])
    # In a file that was typed with a space after each comma, the header has those too.
    is_spaced = any(0 < line.count(f"{delimiter} ") == line.count(delimiter) for line in head[above:][:1])
    rest = itertools.chain(head[above:], lines)
    rows = _rows(
        csv.reader(rest, delimiter=delimiter, skipinitialspace=is_spaced, strict=True), above, remarks
    )
    if layout and layout.kind == "text" and "text" not in dict(options.fields):
        return _with_lists(rows, layout.columns["text"])
    return rows


def _rows(rows: Any, above: int, remarks: collections.Counter[str]) -> Iterator[tuple[int, Row]]:
    """`rows` is a CSV reader that begins with the header."""
    csv.field_size_limit(json_records.LONGEST_RECORD)
    number, delimiter = above + 1, rows.dialect.delimiter
    try:
        names = [name.strip() for name in next(rows, [])]
        if name := next((name for name in names if name and names.count(name) > 1), ""):
            raise BadRecord(number, f"two columns are called {name[:80]!r}. Rename one.")
        number = above + rows.line_num + 1
        for cells in rows:
            if len(names) > 1 and [cell.strip().lstrip("\ufeff") for cell in cells] == names:
                remarks[NO_RECORDS] += 1  # Files that were joined repeat their header.
            elif any(cell.strip() for cell in cells):
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise BadRecord(
                        number,
                        f"the header has {len(names)} cells, and this has {len(cells)}. Put a cell in double "
                        f"quotes if it holds {delimiter!r} or a line break.",
                    )
                yield number, {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
            number = above + rows.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):
            raise BadRecord(number, json_records.TOO_LONG) from None
        raise BadRecord(
            number,
            "a cell begins with a double quote, and does not end with one. Quote it, and double its own.",
        ) from None


def _with_lists(rows: Iterator[tuple[int, Row]], column: str) -> Iterator[tuple[int, Row]]:
    """Where the column's first cell holds messages or token ids, all its cells are read as JSON."""
    has_lists = None
    for number, row in rows:
        if has_lists is None and (cell := row[column]):
            has_lists = spells_messages(cell) or bool(_IDS.fullmatch(cell))
        try:
            yield number, row | {column: from_json(column, row[column], list)} if has_lists else row
        except Unfit as error:
            raise BadRecord(number, str(error)) from None


def _header(lines: list[str], options: RecordOptions) -> tuple[int, str, Layout | None]:
    """Finds the header. Returns the number of lines above it, its delimiter, and the layout that it names.

    If no line names known fields, the header is the first that is not blank. Reading its rows then fails.
    """
    first, lone, widest = None, None, 0
    for number, line in enumerate(lines):
        delimiters = sorted((each for each in _DELIMITERS if each in line), key=line.count, reverse=True)
        for delimiter in delimiters or [_NO_DELIMITER]:
            names = [name.strip() for name in next(csv.reader([line[: 2**16]], delimiter=delimiter), [])]
            if (layout := _layout(names, options)) is None:
                continue
            if layout.needs_several_fields:
                return number, delimiter, layout
            # One word such as `text` may be a title, or a cell under a header that is not understood.
            if lone is None and len(names) > widest:
                if delimiters:
                    return number, delimiter, layout
                lone = (number, delimiter, layout)
        delimiter = next(iter(delimiters), _NO_DELIMITER)
        cells = next(csv.reader([line[: 2**16]], delimiter=delimiter), [])
        filled = 0 if line.startswith("sep=") else sum(bool(cell.strip()) for cell in cells)
        first = first or ((number, delimiter, None) if filled else None)
        widest = max(widest, filled) if filled else 0
    return lone or first or (0, ",", None)


def _layout(names: list[str], options: RecordOptions) -> Layout | None:
    with contextlib.suppress(Unfit):
        return layout_of(names, options)
    return None


def _lines(stream: io.BufferedReader) -> Iterator[str]:
    number, line = 1, ""
    for piece in read_text(stream, by_line=True):
        if len(line := line + piece) > json_records.LONGEST_RECORD:
            raise BadRecord(number, json_records.TOO_LONG)
        if line.endswith("\n"):
            yield line
            number, line = number + 1, ""
    if line:
        yield line
