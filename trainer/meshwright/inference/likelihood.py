"""The log-likelihood of continuations. Texts are packed into rows, whose lengths are powers of two."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.data import Batch
from meshwright.inference.placement import compile_together, logits_of, power_of_two, rounded_up
from meshwright.layers import Decoder
from meshwright.ops import Target
from meshwright.sharding import constrain

TOKENS_ON_A_DEVICE = 2048
"""In a batch of the default size."""
_SHORTEST_ROW = 256
_SCORED_AT_ONCE = 256

Text = tuple[int, ...]


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """Whether each of the continuation's tokens is the likeliest."""


class Likelihoods:
    """Every host must make the same calls, and gets all the results."""

    def __init__(self, model: Decoder, target: Target, batch_size: int | None = None) -> None:
        self._model, self._target, self._batch_size = model, target, batch_size
        self._programs: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def __call__(
        self,
        pairs: Sequence[tuple[Sequence[int], Sequence[int]]],
        note_progress: Callable[[int], object] = lambda _: None,
    ) -> list[Likelihood]:
        """For each context and its continuation. `note_progress` is told how many more pairs are done."""
        # Choices of one token each have the same input, which is then run once.
        readers = collections.defaultdict[Text, list[int]](list)
        for number, (context, continuation) in enumerate(pairs):
            if continuation:
                readers[(*context, *continuation[:-1])].append(number)
        results = [Likelihood(0.0, True)] * len(pairs)
        for batch, placed in self._batches(list(readers)):
            numbers = [number for text, _, _ in placed for number in readers[text]]
            queries = [
                (row, end + place, token)
                for text, row, end in placed
                for number in readers[text]
                for place, token in enumerate(pairs[number][1], -len(pairs[number][1]))
            ]
            cuts = np.cumsum([len(pairs[number][1]) for number in numbers])
            scores = np.split(self._scores(batch, np.array(queries, np.int32)), cuts)
            for number, own in zip(numbers, scores, strict=False):
                results[number] = Likelihood(float(own[:, 0].sum(dtype=np.float64)), bool(own[:, 1].all()))
            note_progress(len(numbers))
        return results

    def _batches(self, texts: list[Text]) -> Iterator[tuple[Batch, list[tuple[Text, int, int]]]]:
        """Each batch, and each of its texts with its row and its end. The shortest fill a row's gap."""
        left = collections.deque(sorted(texts, key=len))
        while left:
            length = max(power_of_two(len(left[-1])), _SHORTEST_ROW)
            rows = rows_in_batch(self._target, length, self._batch_size)
            tokens, segment_ids, positions = np.zeros((3, rows, length), np.int32)
            placed = []
            for row in range(rows):
                end = 0
                while left and end + len(left[0]) <= length:
                    text = left.pop() if end + len(left[-1]) <= length else left.popleft()
                    span = row, slice(end, end := end + len(text))
                    tokens[span], segment_ids[span], positions[span] = text, end, np.arange(len(text))
                    placed.append((text, row, end))
            yield Batch(tokens, None, segment_ids, positions, None), placed

    def _scores(self, batch: Batch, queries: np.ndarray) -> np.ndarray:
        """For each query of a row, a place and a token: its log-probability, and 1 if it is the likeliest."""
        padded = np.pad(queries, ((0, -len(queries) % _SCORED_AT_ONCE), (0, 0)))
        parts, model = padded.reshape(-1, _SCORED_AT_ONCE, 3), self._model
        if (shape := batch.tokens.shape) not in self._programs:
            self._programs[shape] = self._compile(batch, parts[0])
        run, score = self._programs[shape]
        x = run(model, batch)
        return np.concatenate([np.asarray(score(model, x, part)) for part in parts])[: len(queries)]

    def _compile(self, batch: Batch, queries: np.ndarray) -> tuple[Any, Any]:
        layout, model = self._target.layout, self._model
        shape = (*batch.tokens.shape, model.architecture.config.width)
        by_rows = layout.sharding(("batch", None, None), shape)
        x = jax.ShapeDtypeStruct(shape, self._target.dtype, sharding=by_rows)

        # They are defined here so that JAX shares no trace between two targets.
        def run(model: Decoder, batch: Batch) -> jax.Array:
            return model(jax.tree.map(lambda array: constrain(array, "batch", None), batch))

        def score(model: Decoder, x: jax.Array, queries: jax.Array) -> jax.Array:
            rows, places, tokens = queries.T
            logits = logits_of(model, constrain(x[rows, places], None, None))
            is_asked = tokens[:, None] == jnp.arange(logits.shape[1])
            picked = jnp.where(is_asked, jax.nn.log_softmax(logits), 0).sum(axis=1)
            return jnp.stack([picked, logits.argmax(axis=1) == tokens], axis=1)

        with self._target.active():
            running, scoring = (
                jax.jit(run, out_shardings=by_rows),
                jax.jit(score, out_shardings=layout.sharding()),
            )
            return (
                compile_together("hidden", lambda: running.lower(model, batch)),
                compile_together("score", lambda: scoring.lower(model, x, queries)),
            )


def rows_in_batch(target: Target, length: int, batch_size: int | None) -> int:
    """`batch_size`, rounded up so that the mesh splits it, or else a default for rows of that length."""
    shards = target.layout.shards("batch")
    return rounded_up(batch_size or shards * max(TOKENS_ON_A_DEVICE // length, 1), shards)
