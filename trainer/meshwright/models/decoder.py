"""What all families share: a stack of blocks between an embedding and the loss."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright import ops
from meshwright.data import Batch
from meshwright.sharding import Weight
from meshwright.spec.model import ModelSpec

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""From queries, keys and values to their mix: within a row in training, and over a cache in sampling."""

Drop = Callable[[jax.Array, int], jax.Array]
"""Dropout at one of a block's numbered places."""


def keep_all(x: jax.Array, place: int) -> jax.Array:
    return x


class Decoder(nnx.Module):
    """A family has `embedding`, `unembedding` unless tied, and `layers`: one block with stacked weights.

    A block is called with `x`, what `enter` gave beside it, an `Attend` and a `Drop`. From `enter` to
    `leave`, `x` is split along the sequence.
    """

    spec: ModelSpec
    embedding: Weight
    unembedding: Weight
    layers: Any

    @abc.abstractmethod
    def enter(self, tokens: jax.Array, positions: jax.Array, drop: Drop) -> tuple[jax.Array, Any]: ...

    @abc.abstractmethod
    def leave(self, x: jax.Array) -> jax.Array: ...

    def __call__(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        """The last hidden states, `[batch, sequence, embed]`. With a key for each row, dropout is on."""
        spec = self.spec
        attend = functools.partial(ops.attend, segment_ids=batch.segment_ids, window=spec.sliding_window)

        def drop_in(layer: Any) -> Drop:
            if keys is None or not spec.dropout:
                return keep_all
            return lambda x, place: ops.dropout(x, spec.dropout, keys, 2 * layer + place)

        def apply(layer: tuple[Any, Any], x: jax.Array) -> jax.Array:
            return layer[0](x, context, attend, drop_in(layer[1]))

        x, context = self.enter(batch.tokens, batch.positions, drop_in(spec.layers))
        numbers = jnp.arange(spec.layers) if spec.dropout else None
        return ops.join_sequence(self.leave(ops.apply_stack(apply, (self.layers, numbers), x)))

    def loss(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        """The sum of the tokens' weighted losses."""
        return ops.cross_entropy(self(batch, keys), self._table, batch.targets, batch.weights)

    def logits(self, x: jax.Array) -> jax.Array:
        """Of hidden states, in f32."""
        table = self._table[...].astype(x.dtype)
        return jnp.einsum("...e,ve->...v", x, table, preferred_element_type=jnp.float32)

    @property
    def _table(self) -> Weight:
        return self.embedding if self.spec.tie_embeddings else self.unembedding
