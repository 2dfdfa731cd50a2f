"""Where a row's documents lie. A document is a run of equal segment ids, on every chip."""

import jax
import jax.numpy as jnp


def document_starts(segment_ids: jax.Array) -> jax.Array:
    """Whether each token is the first of its document."""
    return jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)), constant_values=True)


def document_numbers(segment_ids: jax.Array) -> jax.Array:
    """Numbers each row's documents from 1, so that an id that comes back starts a new document."""
    return running_count(document_starts(segment_ids))


def running_count(flags: jax.Array) -> jax.Array:
    """Along the last axis. For some lengths, the GPU compiler fails if it fuses this with its neighbours."""
    counts = jax.lax.optimization_barrier(flags.astype(jnp.int32)).cumsum(axis=-1)
    return jax.lax.optimization_barrier(counts)
