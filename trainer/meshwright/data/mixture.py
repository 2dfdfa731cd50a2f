"""Mixes sources in exact proportions. Finding a position's source takes the same time at any position."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Mixture:
    """The proportions in which a run draws rows from its sources. A single source is a mixture too."""

    sizes: tuple[int, ...]
    """The number of rows in each source."""
    shares: tuple[Fraction, ...]
    start: int
    """The position from which these shares hold."""
    used: tuple[int, ...]
    """How many rows each source had given by then."""
    orders: tuple[str, ...]
    """What each source adds to the seed for its shuffle. A source keeps it when others join."""

    @classmethod
    def of(cls, sizes: Sequence[int], weights: Sequence[float]) -> "Mixture":
        exact, count = [Fraction(str(weight)) for weight in weights], len(sizes)
        shares = tuple(weight / sum(exact) for weight in exact)
        return cls(tuple(sizes), shares, 0, (0,) * count, _first_orders(count))

    @classmethod
    def decode(cls, encoded: bytes | None) -> "Mixture":
        """Format 1 may omit `sizes` and `orders`, or the whole file for one source. An unknown size is 0."""
        values = json.loads(encoded or '{"shares": ["1"], "start": 0, "used": [0]}')
        count = len(values["shares"])
        return cls(
            tuple(values.get("sizes", [0] * count)),
            tuple(map(Fraction, values["shares"])),
            values["start"],
            tuple(values["used"]),
            tuple(values.get("orders", _first_orders(count))),
        )

    def used_before(self, position: int) -> list[int]:
        """How many rows each source has given before `position`.

        Each source in turn takes its share, rounded down, of the positions that the earlier sources leave.
        """
        left, rest, counts = position - self.start, Fraction(1), []
        for share, used in zip(self.shares, self.used, strict=True):
            taken = left * share // rest if share else 0
            left, rest = left - taken, rest - share
            counts.append(used + taken)
        return counts

    def at(self, position: int) -> tuple[int, int]:
        """The source of the row at `position`, and how many rows that source has given before."""
        pairs = enumerate(zip(self.used_before(position), self.used_before(position + 1), strict=True))
        return next((source, before) for source, (before, after) in pairs if after > before)

    def end_of(self, epochs: float) -> int:
        """The position at which a mixture of one source has completed `epochs` epochs."""
        return self.start + max(round(epochs * self.sizes[0]), 1) - self.used[0]

    def encode(self) -> bytes:
        return json.dumps(vars(self), default=str).encode()


def _first_orders(count: int) -> tuple[str, ...]:
    return ("",) if count == 1 else tuple(f" source {index}" for index in range(count))
