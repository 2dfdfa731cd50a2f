"""Reading compiled programs."""

import math
import re

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def collectives(compiled):
    """For each kind of collective, the shapes that it produces, without their dimensions of size 1."""
    found = {}
    for results, kind in _COLLECTIVE.findall(compiled.as_text()):
        found.setdefault(kind, []).extend(shapes(results))
    return found


def shapes(text):
    return [
        tuple(int(size) for size in sizes.split(",") if size not in ("", "1"))
        for sizes in re.findall(r"\b(?:pred|[a-z]+\d+)\[([\d,]*)\]", text)
    ]


def elements(shapes):
    return sum(map(math.prod, shapes))
