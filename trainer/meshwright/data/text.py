"""Reads text files in any Unicode encoding, and cuts long texts into pieces for the tokenizer."""

import io
import json
import re
from collections.abc import Iterable, Iterator

from meshwright.data.files import BadRecord

BLOCK_CHARACTERS = 2**18
NOT_UTF8 = "this is not UTF-8 text. Save the file as UTF-8."
HALF_A_PAIR = "its text has half of a surrogate pair, which is no text."

# Safe places to cut a text, best first. Tokenizers that split words first make no token across these.
_CUTS = (re.compile(r"(?s:.*)\S\n(?=\S)"), re.compile(r"(?s:.*)\S(?= \S)"), re.compile(r"(?s:.*)\n"))


def read_text(stream: io.BufferedReader, by_line: bool = False) -> Iterator[str]:
    """Yields blocks or lines of limited length, with no byte-order mark and with `\\n` for each line end."""
    lines = 1
    # Invalid bytes decode to surrogates. Encoding those then fails at an offset that gives the line.
    with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape") as text:
        read = text.readline if by_line else text.read
        try:
            while block := read(BLOCK_CHARACTERS):
                if "\0" in block:
                    raise BadRecord(lines + block.count("\n", 0, block.index("\0")), NOT_UTF8)
                if not block.isascii():
                    block.encode()
                yield block
                lines += block.endswith("\n") if by_line else block.count("\n")
        except UnicodeEncodeError as error:
            raise BadRecord(lines + error.object.count("\n", 0, error.start), NOT_UTF8) from None
        except UnicodeDecodeError:
            raise BadRecord(lines, NOT_UTF8) from None


def checked(text: str) -> str:
    """Raises `UnicodeEncodeError` if the text has half of a surrogate pair."""
    if not text.isascii():
        text.encode()
    return text


def in_pieces(blocks: Iterable[str]) -> Iterator[str]:
    """One text, cut between tokens into pieces that are small enough to tokenize."""
    rest = ""
    for block in blocks:
        rest, start = rest + block, 0
        while len(rest) - start > BLOCK_CHARACTERS:
            end = start + BLOCK_CHARACTERS
            found = next(filter(None, (cut.match(rest, start, end) for cut in _CUTS)), None)
            end = found.end() if found else end
            yield rest[start:end]
            start = end
        rest = rest[start:]
    yield rest
