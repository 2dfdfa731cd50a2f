"""Chooses each row's next token from its logits."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

_BLOCK = 256


@dataclasses.dataclass(frozen=True)
class Sampling:
    max_tokens: int = 128
    temperature: float = 0.0
    """0 always takes the likeliest token."""
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0
    """0 keeps all tokens."""


Draw = Callable[[jax.Array, jax.Array], jax.Array]
"""From a key and one row's logits to a token."""


def draw_in_blocks(key: jax.Array, logits: jax.Array) -> jax.Array:
    """Draws a block of the vocabulary by its total probability, and then a token of that block.

    The distribution is that of `jax.random.categorical`, which needs a random number for every token.
    """
    blocks = jnp.pad(logits, (0, -len(logits) % _BLOCK), constant_values=-jnp.inf).reshape(-1, _BLOCK)
    noise = jax.random.gumbel(key, (len(blocks) + _BLOCK,))
    block = (jax.nn.logsumexp(blocks, axis=1) + noise[_BLOCK:]).argmax()
    return block * _BLOCK + (blocks[block] + noise[:_BLOCK]).argmax()


def keys_for(seed: jax.Array, numbers: jax.Array, positions: jax.Array) -> jax.Array:
    """A key for each row, from its `numbers`, which are `[rows, 2]`, and the position of its next token."""
    root = jax.random.key(seed, impl="threefry2x32")
    return jax.vmap(lambda own, position: functools.reduce(jax.random.fold_in, (*own, position), root))(
        numbers, positions
    )


def choose(logits: jax.Array, keys: jax.Array, sampling: Sampling, draw: Draw) -> jax.Array:
    """From `[rows, vocab]` and a key for each row to its token."""
    if not sampling.temperature:
        return logits.argmax(axis=1)
    logits = (logits - logits.max(axis=1, keepdims=True)) / max(sampling.temperature, 1e-30)
    if 0 < sampling.top_k < logits.shape[1]:
        logits = jnp.where(logits >= jax.lax.top_k(logits, sampling.top_k)[0][:, -1:], logits, -jnp.inf)
    if sampling.top_p < 1:
        ranked = jnp.sort(logits, descending=True)
        needed = (jnp.cumsum(jax.nn.softmax(ranked), axis=1) < sampling.top_p).sum(axis=1, keepdims=True)
        logits = jnp.where(logits >= jnp.take_along_axis(ranked, needed, 1, mode="clip"), logits, -jnp.inf)
    return jax.vmap(draw)(keys, logits)
