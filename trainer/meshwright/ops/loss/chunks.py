"""Cross-entropy that never holds all the logits.

Each device walks over its tokens in chunks. The loss is the end of the forward pass, so a chunk's gradients
are made right away, while its logits are at hand, and nothing is computed twice. The tokens that carry a loss
come first, and the chunks after them are skipped.
"""

from typing import Any

import jax
import jax.numpy as jnp

from meshwright.hardware import Platform
from meshwright.ops import cpu

_CHUNK_LOGITS = {"cpu": 2**22, "gpu": 2**28, "tpu": 2**27}
# With no gradient of the table to add to, chunks are smaller, and so less of the last one is wasted.
_CHUNK_LOGITS_IF_FROZEN = {"cpu": 2**22, "gpu": 2**26, "tpu": 2**26}
_FEWEST_TOKENS_IF_FROZEN = 256
# A GPU multiplies slowly where a side is not a multiple of this, as GPT-2's vocabulary is not.
ALIGNMENT = 16


def padded(table: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(table, ((0, -len(table) % multiple), (0, 0)))


def chunked_loss(
    platform: Platform,
    z_loss: float,
    vocab: tuple[str, ...],
    gradients: int,
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    entries: jax.Array | int,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """The loss, and the first `gradients` of these: the gradient of `x`, and that of `table`.

    The mesh axes in `vocab` split the table's rows. This device's rows from `entries` on are padding.
    """
    given, table = table, padded(table.astype(x.dtype), ALIGNMENT if platform == "gpu" else 1)
    tokens = targets.size
    chunks = min(
        -(-tokens * len(table) // chunk_logits(platform, len(table), table.shape[1], gradients)), tokens
    )
    size = -(-tokens // chunks)
    size += -size % ALIGNMENT if platform == "gpu" else 0
    is_entry = jnp.arange(len(table)) < jnp.minimum(entries, len(given)) if platform == "gpu" else None
    # On a TPU, summing the table's gradient as its transpose spares transposing the logits.
    is_transposed = platform == "tpu"

    x_shape, x = x.shape, jnp.reshape(x, (tokens, -1))
    targets, weights = jnp.ravel(targets), jnp.ravel(weights)
    order, count = _trained_first(weights, vocab)
    targets, weights, taken = (
        jnp.pad(array, (0, chunks * size - tokens)).reshape(chunks, size)
        for array in (targets[order], weights[order], order)
    )

    def score(
        table_gradient: Any, taken: jax.Array, targets: jax.Array, weights: jax.Array
    ) -> tuple[Any, Any]:
        own = x[taken]
        loss, cotangent = _chunk_loss(vocab, z_loss, own, table, targets, weights, is_entry)
        if gradients == 2:
            if is_transposed:
                left, right = own.T, cotangent
            else:
                left, right = cpu.transposed(cotangent) if platform == "cpu" else cotangent.T, own
            table_gradient += jnp.matmul(left, right, preferred_element_type=jnp.float32)
        matmul = cpu.matmul if platform == "cpu" else jnp.matmul
        return table_gradient, (loss, matmul(cotangent, table) if gradients else None)

    def skip(table_gradient: Any, *_: jax.Array) -> tuple[Any, Any]:
        return table_gradient, (jnp.float32(0), jnp.zeros((size, x.shape[1]), x.dtype) if gradients else None)

    def visit(table_gradient: Any, chunk: tuple[jax.Array, ...]) -> tuple[Any, Any]:
        return jax.lax.cond(chunk[0] < count, score, skip, table_gradient, *chunk[1:])

    shape = table.shape[::-1] if is_transposed else table.shape
    # This whole f32 gradient is in the step's peak on a TPU. Scattering it by rows does not lower that peak.
    start = jnp.zeros(shape, jnp.float32) if gradients == 2 else None
    table_gradient, (losses, x_gradient) = jax.lax.scan(
        visit, start, (jnp.arange(chunks) * size, taken, targets, weights)
    )
    if not gradients:
        return losses.sum(), ()
    x_gradient = x_gradient.reshape(chunks * size, -1)[jnp.argsort(order)].reshape(x_shape)
    if table_gradient is None:
        return losses.sum(), (x_gradient,)
    loss, table_gradient = losses.sum(), table_gradient.astype(given.dtype)
    return loss, (x_gradient, (table_gradient.T if is_transposed else table_gradient)[: len(given)])


def chunk_logits(platform: Platform, entries: float, width: int, gradients: int) -> int:
    """The most logits in a chunk. Each rereads the table and its gradient, so small chunks are slow."""
    if gradients < 2:
        return max(_CHUNK_LOGITS_IF_FROZEN[platform], int(entries * _FEWEST_TOKENS_IF_FROZEN))
    return max(_CHUNK_LOGITS[platform], int(entries * width) if platform == "cpu" else 0)


def _trained_first(weights: jax.Array, vocab: tuple[str, ...]) -> tuple[jax.Array, jax.Array]:
    """The tokens' numbers, beginning with those that carry a loss, and how many of them must be scored."""
    is_skipped = weights == 0
    count = jnp.sum(~is_skipped)
    if vocab:  # A chunk then has collectives, which no device may leave out while another runs them.
        count = jax.lax.pmax(count, tuple(jax.sharding.get_abstract_mesh().manual_axes))
    return jnp.argsort(is_skipped, stable=True), count


def _chunk_loss(
    vocab: tuple[str, ...],
    z_loss: float,
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    is_entry: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """The chunk's loss, and the cotangent of this device's share of the logits."""
    logits = jnp.einsum("te,ve->tv", x, table, preferred_element_type=jnp.float32)
    is_here = (targets >= 0) & (targets < (len(table) if is_entry is None else is_entry.sum()))
    picked = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")[:, 0]
    if is_entry is not None:
        logits = jnp.where(is_entry, logits, -jnp.inf)
    peak = jax.lax.pmax(logits.max(axis=1), vocab)
    exponentials = jnp.exp(logits - peak[:, None])
    total, picked = jax.lax.psum(jnp.stack([exponentials.sum(axis=1), jnp.where(is_here, picked, 0)]), vocab)
    log_sum = jnp.log(total) + peak
    losses, scale = log_sum - picked, weights
    if z_loss:
        losses, scale = losses + z_loss * log_sum**2, weights * (1 + 2 * z_loss * log_sum)
    loss = jnp.sum(weights * losses, dtype=jnp.float32)
    is_target = jnp.where(is_here, targets, -1)[:, None] == jnp.arange(len(table))[None, :]
    cotangent = exponentials * (scale / total)[:, None] - jnp.where(is_target, weights[:, None], 0)
    return loss, cotangent.astype(x.dtype)
