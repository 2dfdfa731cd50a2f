"""The mean loss over all held-out rows."""

import collections
import math
from collections.abc import Iterator
from typing import Any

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

_LARGEST_EXPONENT = 700.0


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
        """`eval_loss`, and `eval_NAME` for each of a task's metrics, or for a built-in model's two."""
        in_flight: collections.deque[Any] = collections.deque()
        sums: list[Sums] = []
        for result in self._results(state):
            in_flight.append(result)
            mark(Stage.EVALUATING, part=len(sums) + len(in_flight))
            if len(in_flight) > STEPS_IN_FLIGHT:
                sums.append(jax.device_get(in_flight.popleft()))
        sums += jax.device_get(list(in_flight))
        whole: Sums = jax.tree.map(lambda *parts: math.fsum(parts), *sums)
        if whole.disagreements:
            raise InputError(DISAGREEMENT)
        totals = {"loss": whole.total, **whole.metrics}
        means = {f"eval_{name}": total / (whole.tokens or 1) for name, total in totals.items()}
        if self._program.spec.model:
            means["eval_perplexity"] = math.exp(min(means["eval_loss"], _LARGEST_EXPONENT))
            if self._bytes_per_token:
                means["eval_bits_per_byte"] = means["eval_loss"] / math.log(2) / self._bytes_per_token
        return means

    def _results(self, state: State) -> Iterator[Sums]:
        for first, count, size, compiled in self._parts:
            batches = self._feed.in_order(first, count, size, self._program.rows_sharding(size))
            for number, batch in enumerate(batches):
                yield compiled(state, batch, np.int32(first + number * size))
