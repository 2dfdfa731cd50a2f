"""Attention as the planner sees it: one kernel for each direction, split by rows and by heads."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.ops.attention import cudnn, splash, xla
from meshwright.planner.fused import Kernel

Attend = Callable[..., jax.Array]

_HEADS = "b.h."
_OPERANDS = (_HEADS, _HEADS, _HEADS, "b.")


@dataclass(frozen=True)
class _Habits:
    visited: float | None
    """The share of the scores that it computes. XLA's depends on the length."""
    backward: float
    """The FLOPs of the backward pass, for each of the forward pass."""
    efficiency: float
    score_bytes: int = 0
    """Scratch space for each pair of tokens and each head."""
    mask_bytes: int = 0
    """For each pair of tokens."""
    row_bytes: int = 0
    """For each token and head."""


_HABITS: dict[Attend, _Habits] = {
    xla.attend: _Habits(visited=None, backward=2, efficiency=0.7, score_bytes=4, mask_bytes=1),
    cudnn.attend: _Habits(visited=0.5, backward=2.5, efficiency=0.6, mask_bytes=3),
    # Its softmax statistics are f32, and padded to 128 lanes.
    splash.attend: _Habits(visited=0.53, backward=3.5, efficiency=0.7, row_bytes=512),
}


def declared(attend: Attend, window: int | None, will_run: bool, *arrays: jax.Array) -> jax.Array:
    """`attend(*arrays)`. Unless it `will_run`, the kernel itself is never traced, which takes seconds."""
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    habits, (rows, length, heads, width) = _HABITS[attend], types[0].shape
    visited = habits.visited or xla.visited_share(length, window)
    flops = 4.0 * rows * heads * length**2 * width * visited

    def scratch(ways: Mapping[str, int]) -> float:
        for_heads = heads / ways["h"] * (length * visited * habits.score_bytes + habits.row_bytes)
        return rows / ways["b"] * length * (for_heads + length * habits.mask_bytes)

    kernel = functools.partial(Kernel, efficiency=habits.efficiency, scratch=scratch, uneven=not will_run)
    passes = (
        _Passes(functools.partial(attend, window=window), types)
        if will_run
        else _Outline(attend, types, visited)
    )

    @jax.custom_vjp
    def run(*arrays: jax.Array) -> jax.Array:
        return kernel("attention", passes.alone, _OPERANDS, [_HEADS], flops)(*arrays)[0]

    def forward(*arrays: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        saving = kernel("attention", passes.forward, _OPERANDS, passes.results, flops, sums=False)
        mixed, *saved = saving(*arrays)
        return mixed, saved if will_run else [*arrays, *saved]

    def backward(saved: list[jax.Array], slope: jax.Array) -> tuple[jax.Array | None, ...]:
        operands = [_HEADS, *passes.results[1:]] if will_run else [_HEADS, *_OPERANDS, *passes.results[1:]]
        work = flops * habits.backward
        gradients = kernel("attention gradient", passes.backward, operands, [_HEADS] * 3, work)(slope, *saved)
        return *gradients, None

    run.defvjp(forward, backward)
    return run(*arrays)


class _Passes:
    """A kernel's own two passes, with whatever it saves for the second as plain arrays between them."""

    def __init__(self, attend: Attend, types: Sequence[Any]) -> None:
        self._attend, self._types = attend, types

    def alone(self, _: Any, *arrays: jax.Array) -> list[jax.Array]:
        return [self._attend(*arrays)]

    def forward(self, _: Any, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self._linearize(*arrays))

    def backward(self, _: Any, slope: jax.Array, *saved: jax.Array) -> list[jax.Array]:
        rows, _, heads, _ = slope.shape
        pullback = self._outline(rows, heads)[1]
        return list(jax.tree.unflatten(jax.tree.structure(pullback), saved)(slope))

    @functools.cached_property
    def results(self) -> list[str]:
        """A dimension runs along the rows or the heads if it grows when they do."""
        rows, _, heads, _ = self._types[0].shape
        probes = (jax.tree.leaves(self._outline(*x)) for x in ((rows, heads), (2 * rows, 3 * heads)))
        letters = {2: "b", 3: "h"}
        return [
            "".join(letters.get(new // max(old, 1), ".") for old, new in zip(a.shape, b.shape, strict=True))
            for a, b in zip(*probes, strict=True)
        ]

    def _linearize(self, *arrays: jax.Array) -> Any:
        return jax.vjp(lambda query, key, value: self._attend(query, key, value, arrays[3]), *arrays[:3])

    def _outline(self, rows: int, heads: int) -> Any:
        *parts, segments = self._types
        _, length, all_heads, _ = parts[0].shape
        types = [x.update(shape=(rows, length, x.shape[2] * heads // all_heads, x.shape[3])) for x in parts]
        return jax.eval_shape(self._linearize, *types, segments.update(shape=(rows, length)))


class _Outline:
    """The shapes of the two passes.

    Each kernel saves its result in its own order. A flash kernel adds a number for each row of scores, and
    XLA's adds the scores that it computes.
    """

    results = (_HEADS, _HEADS, "bh..")

    def __init__(self, attend: Attend, types: Sequence[Any], visited: float) -> None:
        query = types[0]
        rows, length, heads, _ = query.shape
        kept = round(length * visited) if attend is xla.attend else math.ceil(4 / query.dtype.itemsize)
        self._saved = (rows, heads, length, kept)

    def alone(self, _: Any, query: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        return [query]

    def forward(self, _: Any, query: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        return [query, query, jnp.empty(self._saved, query.dtype)]

    def backward(self, _: Any, slope: jax.Array, *saved: jax.Array) -> list[jax.Array]:
        return list(saved[:3])
