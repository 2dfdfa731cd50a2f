"""Merges nearby byte ranges of a file, so that one request fetches them together."""

from collections.abc import Sequence
from typing import NamedTuple

from meshwright.storage import Location

LARGEST_MERGE = 2**21
"""The most bytes in a merged range. It bounds the memory that requests in flight spend on gaps."""


class Range(NamedTuple):
    path: Location
    start: int
    end: int


def merged(ranges: Sequence[Range], gap: int) -> list[tuple[Range, list[int]]]:
    """Joins the ranges that are at most `gap` bytes apart. Each result has the indices of those in it.

    The results are in the order of their lowest indices, so what is needed first is fetched first.
    """
    by_file: dict[Location, list[tuple[int, int, int]]] = {}
    for index, (path, start, end) in enumerate(ranges):
        by_file.setdefault(path, []).append((start, end, index))
    found: list[tuple[Range, list[int]]] = []
    for path, spans in by_file.items():
        spans.sort()
        low, high, members = spans[0][0], spans[0][1], [spans[0][2]]
        for start, end, index in spans[1:]:
            if start - high > gap or end - low > LARGEST_MERGE:
                found.append((Range(path, low, high), members))
                low, high, members = start, end, []
            high = max(high, end)
            members.append(index)
        found.append((Range(path, low, high), members))
    return sorted(found, key=lambda each: min(each[1]))
