"""The mean loss over all held-out rows, and over those of each source."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from meshwright.data.batches import Feed
from meshwright.data.rows import Rows
from meshwright.events.progress import Stage, mark
from meshwright.objectives.annotator import Annotator
from meshwright.spec import InputError
from meshwright.training.gradients import Sums
from meshwright.training.loop import STEPS_IN_FLIGHT
from meshwright.training.manual_checks import DISAGREEMENT
from meshwright.training.program import Program
from meshwright.training.state import State


class Source(NamedTuple):
    """One source of held-out rows."""

    name: str
    feed: Feed
    scale: float = 1.0
    """What its sums are multiplied by in the overall ones."""
    rows: Rows | None = None


class Evaluator:
    def __init__(
        self,
        program: Program,
        held_out: Feed | Sequence[Source],
        bytes_per_token: float | None = None,
        annotator: Annotator | None = None,
    ) -> None:
        """Compiles now, so that a program that does not fit fails at the start and not hours in.

        The job's own data is padded to whole batches, so all its sources share one program.
        """
        self._sources = [Source("", held_out)] if isinstance(held_out, Feed) else held_out
        self._program, self._bytes_per_token, self._annotator = program, bytes_per_token, annotator
        sizes = {size for source in self._sources for _, _, size in self._runs(source.feed)}
        if annotator and annotator.evaluate:
            sizes.clear()
        self._compiled = {size: program.compile_evaluation(size) for size in sorted(sizes, reverse=True)}

    def __call__(self, state: State) -> dict[str, float]:
        """`eval_loss`, and `eval_NAME` for each of the task's metrics.

        With several sources, it also gives those for each source, as in `eval_loss.SOURCE`.
        """
        parts = itertools.count(1)
        sums = [_added(self._results(source, state, parts)) for source in self._sources]
        if any(each.disagreements for each in sums):
            raise InputError(DISAGREEMENT)
        # A source with the weight 0 stays out, even if its loss is not finite.
        scaled = (
            _scaled(x, source.scale) for x, source in zip(sums, self._sources, strict=True) if source.scale
        )
        means = _means(_added(scaled))
        if derive := self._program.task.traits.eval_metrics:
            means |= derive(means[self._program.task.traits.eval_basis], self._bytes_per_token)
        if len(sums) > 1:
            for source, own in zip(self._sources, sums, strict=True):
                means |= {f"{name}.{source.name}": mean for name, mean in _means(own).items()}
        return {f"eval_{name}": mean for name, mean in means.items()}

    def _runs(self, feed: Feed) -> list[tuple[int, int, int]]:
        """The first row, the count and the size of the whole batches, and of a last one that is smaller."""
        assert feed.rows is not None
        size = self._program.spec.training.batch_size
        whole, rest = divmod(feed.rows, size)
        return [run for run in ((0, whole, size), (whole * size, 1, rest)) if run[1] and run[2]]

    def _results(self, source: Source, state: State, parts: Iterator[int]) -> list[Sums]:
        feed, annotator, sums = source.feed, self._annotator, list[Sums]()
        model: Any = self._program.model_in(state) if annotator else None
        if annotator and annotator.evaluate:
            assert source.rows is not None
            mark(Stage.EVALUATING, part=next(parts))
            loss = annotator.evaluate(model, source.rows)
            return [Sums(loss.total, loss.count, dict(loss.metrics), {})]
        for first, count, size in self._runs(feed):
            for number, batch in enumerate(
                feed.in_order(first, count, size, self._program.rows_sharding(size))
            ):
                row = np.int32(first + number * size)
                batch = annotator.for_evaluation(model, batch) if annotator else batch
                sums.append(self._compiled[size](state, batch, row, self._program.numbers))
                mark(Stage.EVALUATING, part=next(parts))
                if (oldest := len(sums) - 1 - STEPS_IN_FLIGHT) >= 0:
                    sums[oldest] = jax.device_get(sums[oldest])
        return jax.device_get(sums)


def _added(sums: Iterable[Sums]) -> Sums:
    # `fsum` raises for infinities of both signs.
    return jax.tree.map(lambda *x: math.fsum(x) if np.isfinite(x).all() else sum(map(float, x)), *sums)


def _scaled(sums: Sums, scale: float) -> Sums:
    return jax.tree.map(lambda x: x * scale, sums)


def _means(sums: Sums) -> dict[str, float]:
    return {name: total / (sums.tokens or 1) for name, total in {"loss": sums.total, **sums.metrics}.items()}
