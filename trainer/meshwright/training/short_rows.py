"""Spends little on rows that end in much padding. The step is compiled for a few lengths, and picks one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.ops.sequence import row_unit
from meshwright.training.gradients import Result

_SHARES = (1 / 3, 2 / 3)
_LEAST_SAVING = 128
"""Each length takes time to compile, so it must be this many tokens below the next."""


def lengths_for(whole: int, unit: int) -> list[int]:
    """From the shortest to the whole row."""
    lengths = [whole]
    for share in reversed(_SHARES):
        length = -(-int(share * whole) // unit) * unit
        if 0 < length <= lengths[0] - _LEAST_SAVING:
            lengths.insert(0, length)
    return lengths


def on_short_rows(run: Callable[[Any], Result], inputs: Any) -> Result:
    """`inputs` begin with an `AnnotatedBatch`. If all its rows are padding, every sum is 0."""

    def on_first(length: int) -> Result:
        return traced(jax.tree.map(lambda x: x[:, :length] if x.ndim > 1 else x, inputs))

    def on_none() -> Result:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), traced.eval_shape(inputs))

    traced, is_real = jax.jit(run), inputs[0].rows.segment_ids > 0
    lengths = lengths_for(is_real.shape[1], row_unit())
    choice = (is_real.sum(axis=1).max() > jnp.array([0, *lengths])).sum()
    return jax.lax.switch(choice, [on_none, *(functools.partial(on_first, length) for length in lengths)])
