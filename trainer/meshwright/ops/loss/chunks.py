"""Cross-entropy that never holds all the logits.

Each device walks over its tokens in chunks. The loss is the end of the forward pass, so a chunk's gradients
are made right away, while its logits are at hand, and nothing is computed twice. The tokens that carry a loss
come first, and the chunks after them are skipped.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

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


def aligned(platform: Platform, table: jax.Array, dtype: DTypeLike) -> jax.Array:
    return padded(table.astype(dtype), ALIGNMENT if platform == "gpu" else 1)


def chunked_losses(
    platform: Platform, z_loss: float, temperature: float, vocab: tuple[str, ...], *operands: Any
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Each token's weighted cross-entropy, and the gradients of their sum. The operands are `in_chunks`'s."""
    return in_chunks(functools.partial(_chunk_loss, vocab, z_loss, temperature), platform, vocab, *operands)


def in_chunks(
    chunk_loss: Callable[..., tuple[jax.Array, jax.Array]],
    platform: Platform,
    vocab: tuple[str, ...],
    gradients: int,
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    entries: jax.Array | int,
    *others: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Each token's losses, and the first `gradients` of these: the gradient of `x`, and that of `table`.

    The mesh axes in `vocab` split the table's rows. This device's rows from `entries` on are padding.
    `chunk_loss` is like `_chunk_loss`, and also gets its tokens of `others`, which are shaped like `x`.
    """
    given, table = table, aligned(platform, table, x.dtype)
    tokens = targets.size
    chunks = min(
        -(-tokens * len(table) // chunk_logits(platform, len(table), table.shape[1], gradients)), tokens
    )
    size = -(-tokens // chunks)
    size += -size % ALIGNMENT if platform == "gpu" else 0
    # On a CPU, a large chunk that is mostly filling is scored only up to its middle.
    has_halves = platform == "cpu" and gradients < 2 and size * len(table) > _CHUNK_LOGITS["cpu"]
    is_entry = jnp.arange(len(table)) < jnp.minimum(entries, len(given)) if platform == "gpu" else None
    # On a TPU, summing the table's gradient as its transpose spares transposing the logits.
    is_transposed = platform == "tpu"

    tokens_shape, (x, *vectors) = targets.shape, (jnp.reshape(a, (tokens, -1)) for a in (x, *others))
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
        losses, cotangent = chunk_loss(own, table, targets, weights, is_entry, *(a[taken] for a in vectors))
        if gradients == 2:
            if is_transposed:
                left, right = own.T, cotangent
            else:
                left, right = cpu.transposed(cotangent) if platform == "cpu" else cotangent.T, own
            table_gradient += jnp.matmul(left, right, preferred_element_type=jnp.float32)
        matmul = cpu.matmul if platform == "cpu" else jnp.matmul
        return table_gradient, (losses, matmul(cotangent, table) if gradients else None)

    def score_half(table_gradient: Any, *chunk: jax.Array) -> tuple[Any, Any]:
        table_gradient, found = score(table_gradient, *(array[: size // 2] for array in chunk))
        return table_gradient, jax.tree.map(
            lambda a: jnp.pad(a, [(0, size - len(a))] + [(0, 0)] * (a.ndim - 1)), found
        )

    def visit(table_gradient: Any, chunk: tuple[jax.Array, ...]) -> tuple[Any, Any]:
        left, arrays = count - chunk[0], (table_gradient, *chunk[1:])
        whole = jax.jit(score)
        types = whole.eval_shape(*arrays)[1]

        def skip(table_gradient: Any, *_: jax.Array) -> tuple[Any, Any]:
            return table_gradient, jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), types)

        if has_halves and size > 1:
            return jax.lax.switch(
                jnp.int32(left > 0) + (left > size // 2), [skip, score_half, whole], *arrays
            )
        return jax.lax.cond(left > 0, whole, skip, *arrays)

    shape = table.shape[::-1] if is_transposed else table.shape
    # This whole f32 gradient is in the step's peak on a TPU. Scattering it by rows does not lower that peak.
    start = jnp.zeros(shape, jnp.float32) if gradients == 2 else None
    table_gradient, found = jax.lax.scan(visit, start, (jnp.arange(chunks) * size, taken, targets, weights))
    places = jnp.argsort(order).reshape(tokens_shape)
    losses, x_gradient = jax.tree.map(lambda a: a.reshape(chunks * size, *a.shape[2:])[places], found)
    if table_gradient is None:
        return losses, (x_gradient,) if gradients else ()
    table_gradient = table_gradient.astype(given.dtype)
    return losses, (x_gradient, (table_gradient.T if is_transposed else table_gradient)[: len(given)])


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


def logits_of(x: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.einsum("te,ve->tv", x, table, preferred_element_type=jnp.float32)


def _chunk_loss(
    vocab: tuple[str, ...], z_loss: float, temperature: float, x: jax.Array, table: jax.Array, *others: Any
) -> tuple[jax.Array, jax.Array]:
    """The weighted losses of a chunk's tokens, and the cotangent of this device's share of the logits."""
    losses, cotangent = cross_entropy_of(vocab, z_loss, logits_of(x, table) / temperature, *others)
    return losses, (cotangent / temperature).astype(x.dtype)


def cross_entropy_of(
    vocab: tuple[str, ...],
    z_loss: float,
    logits: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    is_entry: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """`_chunk_loss`, from the logits and in f32."""
    entries = logits.shape[1]
    is_here = (targets >= 0) & (targets < (entries if is_entry is None else is_entry.sum()))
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
    is_target = jnp.where(is_here, targets, -1)[:, None] == jnp.arange(entries)[None, :]
    cotangent = exponentials * (scale / total)[:, None] - jnp.where(is_target, weights[:, None], 0)
    return weights * losses, cotangent
