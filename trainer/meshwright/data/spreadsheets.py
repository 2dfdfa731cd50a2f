"""The rows of a CSV or TSV file, as spreadsheets save them.

Python's reader is used, and not PyArrow's, which lets a stray quote swallow the rows after it with no error.
"""

import csv
import io
import itertools
from collections.abc import Iterator

from meshwright.data import json_records
from meshwright.data.examples import Unfit
from meshwright.data.files import BadRecord, Reading
from meshwright.data.layouts import layout_of
from meshwright.data.text import read_text

_DELIMITERS = (",", ";", "\t")
_NO_DELIMITER = "\0"
_MOST_LINES_ABOVE_HEADER = 10


def read_sheet(stream: io.BufferedReader, reading: Reading) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each with the line on which it begins. An empty cell is a null."""
    lines = _lines(stream)
    head = list(itertools.islice(lines, _MOST_LINES_ABOVE_HEADER + 1))
    above, delimiter = _header(head, reading)
    csv.field_size_limit(json_records.LONGEST_RECORD)
    rows = csv.reader(itertools.chain(head[above:], lines), delimiter=delimiter, strict=True)
    number = above + 1
    try:
        names = [name.strip() for name in next(rows, [])]
        for name in (name for name in names if name and names.count(name) > 1):
            raise BadRecord(number, f"two columns are called {name[:80]!r}. Rename one.")
        number = above + rows.line_num + 1
        for cells in rows:
            if any(cell.strip() for cell in cells):
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise BadRecord(
                        number,
                        f"it has {len(cells)} cells, and the header has {len(names)}. Put a cell in double "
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


def _header(lines: list[str], reading: Reading) -> tuple[int, str]:
    """How many lines come before the first that names a record's fields, and its delimiter.

    Failing that, it is the first line with anything in it, and reading its rows gives the error.
    """
    first = None
    for number, line in enumerate(lines):
        delimiter = max(_DELIMITERS, key=line.count)
        delimiter = delimiter if delimiter in line else _NO_DELIMITER
        names = [name.strip() for name in next(csv.reader([line[: 2**16]], delimiter=delimiter), [])]
        try:
            layout_of(names, reading)
        except Unfit:
            first = first or ((number, delimiter) if any(names) and not line.startswith("sep=") else None)
        else:
            return number, delimiter
    return first or (0, ",")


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
