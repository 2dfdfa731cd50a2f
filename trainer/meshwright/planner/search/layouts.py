"""Finds the quickest layout that fits, for each shape of mesh."""

import math
from collections.abc import Sequence

import numpy as np

from meshwright.planner.cost.estimate import Costs, Estimate
from meshwright.planner.cost.layout_space import Choice
from meshwright.planner.search.solver import AxisProblem, node_groups

_ROUNDS = 2
_MOST_PEAKS = 6
# Estimates are rough, so a mesh of more axes has to win by this much.
_MARGIN = 0.99
# The time that it takes to start a program on many devices, and to wait for all of them.
_START_SECONDS = {"cpu": 1e-4, "gpu": 2e-5, "tpu": 5e-6}


def search(costs: Costs, shapes: Sequence[tuple[int, ...]], limit: int | None) -> list[Estimate]:
    """The best layout for each mesh shape, and the layout that splits nothing, sorted best first."""
    searcher = _Search(costs, limit or math.inf)
    whole = costs.estimate(costs.space.whole(shapes[0]))
    if math.prod(shapes[0]) <= 1 or costs.space.slots <= 1:
        return [whole]
    found = [searcher.best(shape) for shape in shapes]

    def rank(estimate: Estimate) -> tuple[float, float]:
        (excess, seconds), margins = searcher.rank(estimate), len(estimate.choice.shape)
        if estimate is not whole:
            seconds, margins = seconds + _START_SECONDS[costs.machine.chip.platform], margins + 1
        return excess, seconds / _MARGIN**margins

    return sorted([whole, *(estimate for estimate in found if estimate.choice.slots.any())], key=rank)


class _Search:
    def __init__(self, costs: Costs, limit: float) -> None:
        self._costs, self._limit, self._groups = costs, limit, node_groups(costs.space)
        self._lines: dict[int, Choice] = {}

    def rank(self, estimate: Estimate) -> tuple[float, float]:
        return max(estimate.peak_bytes, self._limit), estimate.seconds

    def best(self, shape: tuple[int, ...]) -> Estimate:
        """Solves one mesh axis at a time, starting from no split and from the best one-axis layout."""
        costs, axes = self._costs, [axis for axis, size in enumerate(shape) if size > 1]
        if (devices := math.prod(shape)) not in self._lines:
            self._lines[devices] = self._solve(costs.space.whole((devices,)), 0, self._limit)
        slots = np.where(np.array(shape)[:, None] > 1, self._lines[devices].slots, 0)
        line = costs.estimate(Choice(costs.space, shape, slots))
        if len(axes) == 1:
            return line
        choice = costs.space.whole(shape)
        for axis in reversed(axes):
            # The axes that are still to come will take their part of the memory.
            choice = self._solve(choice, axis, self._limit * math.prod(shape[:axis]))
        best = min(line, costs.estimate(choice), key=self.rank)
        for _ in range(_ROUNDS):
            before = best
            for axis in reversed(axes):
                best = min(best, costs.estimate(self._solve(best.choice, axis, self._limit)), key=self.rank)
            if self.rank(best) >= (self.rank(before)[0], before.seconds * _MARGIN):
                break
        return best

    def _solve(self, choice: Choice, axis: int, limit: float) -> Choice:
        """Solves one axis. It adds a memory constraint only where an earlier solution peaked over `limit`."""
        problem, moments, tried = AxisProblem(self._costs, self._groups, choice, axis), set(), []
        for _ in range(_MOST_PEAKS):
            tried.append(estimate := self._costs.estimate(problem.solve()))
            if estimate.peak_bytes <= limit or estimate.peak_moment in moments:
                break
            moments.add(estimate.peak_moment)
            problem.limit_memory(estimate.peak_moment, limit)
        return min(tried, key=lambda estimate: (max(estimate.peak_bytes, limit), estimate.seconds)).choice
