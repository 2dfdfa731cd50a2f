"""The mean loss over all held-out rows."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from meshwright.data.batches import Feed
from meshwright.events.progress import Stage, mark
from meshwright.spec import InputError
from meshwright.training.gradients import Sums
from meshwright.training.loop import STEPS_IN_FLIGHT
from meshwright.training.manual_checks import DISAGREEMENT
from meshwright.training.program import Program
from meshwright.training.state import State


class Evaluator:
    def __init__(self, program: Program, feed: Feed, bytes_per_token: float | None = None) -> None:
        """Compiles now, so that a program that does not fit fails at the start and not hours in."""
        assert feed.rows is not None
        size = program.spec.training.batch_size
        whole, rest = divmod(feed.rows, size)
        self._program, self._feed, self._bytes_per_token = program, feed, bytes_per_token
        self._parts = [
            (first, count, size, program.compile_evaluation(size))
            for first, count, size in ((0, whole, size), (whole * size, 1, rest))
            if count and size
        ]

    def __call__(self, state: State) -> dict[str, float]:
        """`eval_loss`, and `eval_NAME` for each of the task's metrics."""
        sums: list[Sums] = []
        for number, result in enumerate(self._results(state)):
            sums.append(result)
            mark(Stage.EVALUATING, part=number + 1)
            if (oldest := number - STEPS_IN_FLIGHT) >= 0:
                sums[oldest] = jax.device_get(sums[oldest])
        whole: Sums = jax.tree.map(lambda *parts: math.fsum(parts), *jax.device_get(sums))
        if whole.disagreements:
            raise InputError(DISAGREEMENT)
        totals = {"loss": whole.total, **whole.metrics}
        means = {name: total / (whole.tokens or 1) for name, total in totals.items()}
        if derive := self._program.task.traits.eval_metrics:
            means |= derive(means["loss"], self._bytes_per_token)
        return {f"eval_{name}": mean for name, mean in means.items()}

    def _results(self, state: State) -> Iterator[Sums]:
        for first, count, size, compiled in self._parts:
            batches = self._feed.in_order(first, count, size, self._program.rows_sharding(size))
            for number, batch in enumerate(batches):
                yield compiled(state, batch, np.int32(first + number * size))
