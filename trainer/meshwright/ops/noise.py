"""Randomness that no mesh or microbatch changes."""

import jax
import jax.numpy as jnp

from meshwright.ops.sequence import split_sequence, whole_length


def dropout(x: jax.Array, rate: float, keys: jax.Array, place: jax.Array | int) -> jax.Array:
    """`x` is the residual stream, and `keys` has one for each row. Each `place` gets its own mask."""
    shape = (whole_length(x), *x.shape[2:])

    def kept(key: jax.Array) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(key, place), 1 - rate, shape)

    return jnp.where(split_sequence(jax.vmap(kept)(keys)), x / (1 - rate), 0)
