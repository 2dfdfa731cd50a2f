"""Where in the order of rows each step's batch begins, given `data.skip_steps`."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Positions:
    """Data positions for the steps after `step`. By then, `position` rows had been used or skipped."""

    step: int
    position: int
    batch_size: int
    skips: Iterable[tuple[int, int]] = ()

    def after(self, step: int) -> int:
        """The position after `step`. At a range's first step, the data skips a batch for each step in it."""
        skipped = sum(last - first + 1 for first, last in self.skips if self.step < first <= step)
        return self.position + (step - self.step + skipped) * self.batch_size

    def of_batch(self, number: int) -> int:
        """The first row of this attempt's batch `number`, counted from 0."""
        return self.after(self.step + number + 1) - self.batch_size
