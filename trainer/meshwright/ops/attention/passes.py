"""Attention as the planner sees it: a forward pass, a backward pass, and the residuals between them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshwright.ops.kernel import Implementation, Kernel, Pass, Split
from meshwright.ops.remat_names import ATTENDED

HEADS = "bshw"
OPERANDS = (HEADS, HEADS, HEADS, "bs")


def attend(kernel: Kernel, chosen: Implementation, function: Callable[..., Any] | None, *arrays: Any) -> Any:
    """`function(*arrays)`, whose residuals cross from one pass to the other as plain arrays.

    Tracing `function` takes seconds, so it is None for a plan that will not run. Only shapes are right then.
    """
    *types, segments = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
    all_rows, length, all_heads, _ = types[0].shape
    a_pass = functools.partial(Pass, kernel, chosen, uneven=not function)
    forward_pass = functools.partial(a_pass, "attention", chosen.forward_scratch, OPERANDS)
    backward_pass = functools.partial(
        a_pass, "attention gradient", chosen.backward_scratch, work=chosen.backward
    )

    def alone(_: Split, *arrays: jax.Array) -> list[jax.Array]:
        return [function(*arrays) if function else arrays[0]]

    def linearize(*arrays: jax.Array) -> Any:
        return jax.vjp(lambda *inputs: alone({}, *inputs, arrays[3])[0], *arrays[:3])

    def shapes_for(rows: int, heads: int) -> Any:
        shares = [x.update(shape=(rows, length, x.shape[2] * heads // all_heads, x.shape[3])) for x in types]
        return jax.eval_shape(linearize, *shares, segments.update(shape=(rows, length)))

    @functools.cache
    def results() -> list[str]:
        """The letters of the result and the residuals. A dimension is `b` or `h` if it grows as they do."""
        sizes, letters = [(all_rows, all_heads), (2 * all_rows, 3 * all_heads)], {2: "b", 3: "h"}
        return [
            "".join(letters.get(new // max(old, 1), ".") for old, new in zip(a.shape, b.shape, strict=True))
            for a, b in zip(*(jax.tree.leaves(shapes_for(*each)) for each in sizes), strict=True)
        ]

    def pull_back(_: Split, cotangent: jax.Array, *saved: jax.Array) -> list[jax.Array]:
        pullback = shapes_for(len(cotangent), cotangent.shape[2])[1]
        return list(jax.tree.unflatten(jax.tree.structure(pullback), saved)(cotangent))

    def forward(*arrays: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        if function:
            saving = forward_pass(results(), lambda _, *x: jax.tree.leaves(linearize(*x)), sums=False)
            mixed, *saved = saving(*arrays)
            return mixed, saved
        # The residuals are a copy of the result, and the softmax's sums or, in XLA's, the scores themselves.
        shape = (all_rows, all_heads, length, math.ceil(chosen.saved_bytes(kernel) / types[0].dtype.itemsize))
        saving = forward_pass(
            [HEADS, HEADS, "bhs."], lambda _, x, *rest: [x, x, jnp.empty(shape, x.dtype)], sums=False
        )
        mixed, copy, sums = (checkpoint_name(array, ATTENDED) for array in saving(*arrays))
        return mixed, [*arrays, copy if chosen.saves_a_copy else mixed, sums]

    def backward(saved: list[jax.Array], cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
        if function:
            gradients = backward_pass([HEADS, *results()[1:]], [HEADS] * 3, pull_back)
        else:
            gradients = backward_pass([HEADS, *OPERANDS, HEADS, "bhs."], [HEADS] * 3, lambda _, *x: x[1:4])
        return *gradients(cotangent, *saved), None

    run = jax.custom_vjp(lambda *arrays: forward_pass([HEADS], alone)(*arrays)[0])
    run.defvjp(forward, backward)
    return run(*arrays)
