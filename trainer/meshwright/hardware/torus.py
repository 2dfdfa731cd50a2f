"""The shape of a TPU slice, and where a mesh's axes lie on it."""

import functools
import itertools
import math
from collections.abc import Iterator

from meshwright.schema.divisors import divisors

Sides = tuple[int, ...]


def squarest(chips: int, rank: int) -> Sides:
    """The usual shape of a slice: `squarest(32, 2)` is (4, 8), and `squarest(4, 3)` is (2, 2, 1)."""
    sides = min(_factorings(chips, (chips,) * rank), key=lambda sides: (sum(sides), sides))
    return tuple(sorted(sides, key=lambda side: side == 1))


def split_chips(shape: Sides, devices_per_chip: int) -> tuple[Sides, int]:
    """A mesh's shape in chips, and the axis that joins a chip's devices: the last that has room for them."""
    axis = max(axis for axis, size in enumerate(shape) if size % devices_per_chip == 0)
    return (*shape[:axis], shape[axis] // devices_per_chip, *shape[axis + 1 :]), axis


def rings(sides: Sides, wraparound: int) -> tuple[bool, ...]:
    """Which sides wrap around. In three dimensions only whole cubes do, through optical switches."""
    wraps = tuple(wraparound > 0 and side % wraparound == 0 for side in sides)
    return wraps if len(sides) < 3 else (all(wraps),) * len(sides)


@functools.lru_cache(maxsize=1024)
def lay_out(shape: Sides, sides: Sides) -> tuple[Sides, ...]:
    """For each mesh axis, how many chips it spans along each side. Later axes take adjacent chips.

    As in `mesh_utils.create_device_mesh`, the last axis chooses first, and whole sides come before parts.
    """
    return _lay_out(shape, sides, may_split=False) or _lay_out(shape, sides, may_split=True)


def _lay_out(shape: Sides, sides: Sides, may_split: bool) -> tuple[Sides, ...]:
    left, spans = sides, []
    for size in reversed(shape):
        choices = [
            span
            for span in _factorings(size, left)
            if may_split or all(part in (1, side) for part, side in zip(span, sides, strict=True))
        ]
        if not choices:
            return ()
        spans.append(max(choices, key=functools.partial(_merit, sides, left)))
        left = tuple(side // part for side, part in zip(left, spans[-1], strict=True))
    return tuple(reversed(spans))


def _merit(sides: Sides, left: Sides, span: Sides) -> tuple[int, int, int, Sides]:
    whole = [part for part, side in zip(span, sides, strict=True) if part == side > 1]
    begun = [part for part, side, free in zip(span, sides, left, strict=True) if free < side]
    return math.prod(whole), len(whole), math.prod(begun), span


def _factorings(number: int, within: Sides) -> Iterator[Sides]:
    """Each way to write `number` as a product of one divisor of each of `within`."""
    for first in itertools.product(*(divisors(math.gcd(number, side)) for side in within[:-1])):
        last, remainder = divmod(number, math.prod(first))
        if not remainder and within[-1] % last == 0:
            yield (*first, last)
