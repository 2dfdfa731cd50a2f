"""Attention as the planner sees it: one kernel for each direction, split by rows and by heads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshwright.ops.attention.kernels import CUDNN_PACKED, AttentionKernel, AttentionSizes, Bytes
from meshwright.ops.attention.packed import slots_for
from meshwright.ops.names import ATTENDED
from meshwright.planner.graph.kernels import Kernel

Attend = Callable[..., jax.Array]

_HEADS = "b.h."
_OPERANDS = (_HEADS, _HEADS, _HEADS, "b.")


def declared(chosen: AttentionKernel, sizes: AttentionSizes, will_run: bool, *arrays: jax.Array) -> jax.Array:
    """`chosen.attend(*arrays)`. Unless it `will_run`, the kernel is never traced, which takes seconds."""
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    rows, length, heads, width = types[0].shape
    flops = 4.0 * rows * heads * length**2 * width * chosen.visited_share(length, sizes.window)

    def declaring(scratch: Bytes) -> Callable[..., Kernel]:
        return functools.partial(
            Kernel,
            efficiency=chosen.efficiency,
            scratch=lambda ways: scratch(sizes, rows / ways["b"], heads / ways["h"]),
            uneven=not will_run,
        )

    kernel, gradient_kernel = declaring(chosen.forward_scratch), declaring(chosen.backward_scratch)
    attend = functools.partial(chosen.attend, window=sizes.window)
    if chosen is CUDNN_PACKED:  # What it saves must have the same form on any share of the arrays.
        attend = functools.partial(attend, slots=slots_for(rows * length, heads, width, sizes.is_grouped))
    passes = _Passes(attend, types) if will_run else _Outline(types[0], chosen.saved_bytes(sizes))

    @jax.custom_vjp
    def run(*arrays: jax.Array) -> jax.Array:
        return kernel("attention", passes.alone, _OPERANDS, [_HEADS], flops)(*arrays)[0]

    def forward(*arrays: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        saving = kernel("attention", passes.forward, _OPERANDS, passes.results, flops, sums=False)
        mixed, *saved = saving(*arrays)
        if will_run:
            return mixed, saved
        mixed, copy, sums = (checkpoint_name(array, ATTENDED) for array in (mixed, *saved))
        return mixed, [*arrays, copy if chosen.saves_a_copy else mixed, sums]

    def backward(saved: list[jax.Array], cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
        operands = [_HEADS, *passes.results[1:]] if will_run else [_HEADS, *_OPERANDS, *passes.results[1:]]
        work = flops * chosen.backward
        gradients = gradient_kernel("attention gradient", passes.backward, operands, [_HEADS] * 3, work)
        return *gradients(cotangent, *saved), None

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

    def backward(self, _: Any, cotangent: jax.Array, *saved: jax.Array) -> list[jax.Array]:
        rows, _, heads, _ = cotangent.shape
        pullback = self._outline(rows, heads)[1]
        return list(jax.tree.unflatten(jax.tree.structure(pullback), saved)(cotangent))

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

    A kernel may save its result in an order of its own. A flash kernel adds a number for each row of scores,
    and XLA's adds the scores that it computes.
    """

    results = (_HEADS, _HEADS, "bh..")

    def __init__(self, query: jax.ShapeDtypeStruct, saved_bytes: float) -> None:
        rows, length, heads, _ = query.shape
        self._saved = (rows, heads, length, math.ceil(saved_bytes / query.dtype.itemsize))

    def alone(self, _: Any, query: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        return [query]

    def forward(self, _: Any, query: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        return [query, query, jnp.empty(self._saved, query.dtype)]

    def backward(self, _: Any, cotangent: jax.Array, *saved: jax.Array) -> list[jax.Array]:
        return list(saved[:3])
