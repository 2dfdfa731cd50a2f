"""The values in JSON Lines, or in a JSON array, one at a time."""

import codecs
import decimal
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from meshwright.data.files import BadRecord
from meshwright.data.text import HALF_A_PAIR, NOT_UTF8, read_text

LONGEST_RECORD = 2**26
TOO_LONG = f"a record may have at most {LONGEST_RECORD // 2**20} MiB."

_MOST_DEPTH = 200
_LONE_SURROGATE = re.compile(r"\\u[dD][89abAB]..(?=[^\\]|\\[^u]|\\u(?![dD][c-fC-F])..)")
_TOO_DEEP = "this value is nested too deep, or has too long a number."


def is_lines(head: bytes) -> bool:
    """Whether a file that begins with `head` is UTF-8 JSON Lines, with an object on each line."""
    first, newline, _ = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    first = first.rstrip()
    return (
        first.startswith(b"{") and (first.endswith(b"}") or not newline) and not re.search(rb"[\r\0]", first)
    )


def read_lines(stream: io.BufferedReader, span: tuple[int, int] | None) -> Iterator[tuple[int, Any]]:
    """Yields each line's number and value. With a byte `span`, only lines that begin in it, from number 1."""
    position, end = span or (0, float("inf"))
    if position:
        stream.seek(position - 1)
        position += len(stream.readline(LONGEST_RECORD + 1)) - 1
    number = 0
    while position < end and (line := stream.readline(LONGEST_RECORD + 1)):
        position, number = position + len(line), number + 1
        if len(line) > LONGEST_RECORD:
            raise BadRecord(number, TOO_LONG)
        try:
            value = orjson.loads(line)
        except ValueError:
            # Retry with Python's parser, which accepts NaN. Concatenated files have byte-order marks inside.
            if not (line := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            value = _parse(line, number)
        yield number, value


def read_values(stream: io.BufferedReader) -> Iterator[tuple[int, Any]]:
    """The items of an array, or values that follow each other, each with the line on which it begins."""
    import ijson

    # `ijson.items` would do this, but its memory grows with the square of a value's depth.
    depth, outer, builder, first = 0, None, None, (0, 0)
    for number, position, events in _events(stream):
        if position - first[1] > LONGEST_RECORD and builder is not None:
            raise BadRecord(first[0], TOO_LONG)
        for event, value in events:
            if outer is None:
                outer = int(event == "start_array")
            elif depth < outer:
                raise BadRecord(number, "more follows the array. Use one array, or an object on each line.")
            depth -= event in ("end_map", "end_array")
            if depth >= outer:
                if builder is None:
                    builder, first = ijson.ObjectBuilder(), (number, position)
                builder.event(event, float(value) if type(value) is decimal.Decimal else value)
            depth += event in ("start_map", "start_array")
            if depth > _MOST_DEPTH:
                raise BadRecord(number, _TOO_DEEP)
            if depth == outer and builder is not None:
                yield first[0], builder.value
                builder = None


def _events(stream: io.BufferedReader) -> Iterator[tuple[int, int, list[tuple[str, Any]]]]:
    """Yields `(line number, character offset, parser events)` for each line, or each piece of a long one."""
    import ijson

    found, line, number, position, last = ijson.sendable_list(), "", 1, 0, 0
    parser = ijson.basic_parse_coro(found, multiple_values=True)
    try:
        for line in read_text(stream, by_line=True):
            if _has_half_a_pair(line):
                raise BadRecord(number, HALF_A_PAIR)
            parser.send(line.encode())
            if position - (last := position if found else last) > LONGEST_RECORD:
                raise BadRecord(number, TOO_LONG)
            yield number, position, found
            found.clear()
            number, position = number + line.endswith("\n"), position + len(line)
        parser.send(b"\nnull")  # The parser refuses a file with no value in it, and holds back a last number.
        parser.close()
    except (ijson.JSONError, UnicodeDecodeError) as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        advice = " Write null in place of NaN and Infinity." if "NaN" in line or "Infinity" in line else ""
        problem = f"this is not valid JSON: {reason.splitlines()[0].rstrip('.')}.{advice}"
        raise BadRecord(number, problem) from None
    yield number, position, found[:-1]


def _has_half_a_pair(line: str) -> bool:
    """Finds a lone surrogate escape, which ijson would silently replace with a question mark."""
    return bool(_LONE_SURROGATE.search(line) and _LONE_SURROGATE.search(line.replace("\\\\", "..")))


def _parse(line: bytes, number: int) -> Any:
    try:
        return json.loads(line.decode())
    except UnicodeDecodeError:
        raise BadRecord(number, NOT_UTF8) from None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        there = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        place = repr(there) if there else "the end"
        raise BadRecord(number, f"this is not valid JSON: {problem}, at {place}.") from None
    except (RecursionError, ValueError):
        raise BadRecord(number, _TOO_DEEP) from None
