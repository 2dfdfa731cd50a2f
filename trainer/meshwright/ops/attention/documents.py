"""Where a row's documents lie. A document is a run of equal segment ids, on every chip."""

import jax
import jax.numpy as jnp


def document_starts(segment_ids: jax.Array) -> jax.Array:
    """Whether each token is the first of its document."""
    return jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)), constant_values=True)


def document_numbers(segment_ids: jax.Array) -> jax.Array:
    """Numbers each row's documents from 1, so that an id that comes back starts a new document."""
    return document_starts(segment_ids).cumsum(axis=1, dtype=jnp.int32)
