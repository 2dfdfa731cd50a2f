"""Dropout whose masks are the same on any mesh and with any microbatch size."""

import jax
import jax.numpy as jnp

from meshwright.ops.sequence import split_sequence
from meshwright.ops.target import active_target, is_manual


def dropout(x: jax.Array, rate: float, keys: jax.Array, place: jax.Array | int) -> jax.Array:
    """`x` is the residual stream, and `keys` has a key for each row. Each `place` gets its own mask."""
    target = active_target()
    shares = target.layout.size(target.sequence_axes) if is_manual() else 1
    shape = (x.shape[1] * shares, *x.shape[2:])  # A mask is drawn for the whole sequence, and then split.

    def kept(key: jax.Array) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(key, place), 1 - rate, shape)

    return jnp.where(split_sequence(jax.vmap(kept)(keys)), x / (1 - rate), 0)
