"""Cross-entropy that never holds all the logits.

Each device walks over its tokens in chunks. The loss is the end of the forward pass, so a chunk's gradients
are made right away, while its logits are at hand, and nothing is computed twice.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from meshwright.ops.target import active_target
from meshwright.sharding import Weight

_CHUNK_LOGITS = {"cpu": 2**22, "gpu": 2**27, "tpu": 2**27}


@dataclass(frozen=True)
class _Split:
    """The mesh axes that split the tokens, and the table's two dimensions."""

    batch: tuple[str, ...]
    vocab: tuple[str, ...]
    embed: tuple[str, ...]
    chunk_logits: int


def cross_entropy(x: jax.Array, table: Weight, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted sum of each token's loss, where the logits are `x @ table.T`.

    `x` is `[batch, sequence, embed]`, `table` is `[vocab, embed]`, and the others are `[batch, sequence]`.
    """
    target = active_target()
    layout = target.layout
    rows, matrix = layout.spec(("batch", None), targets.shape), layout.spec(table.axes, table.shape)
    split = _Split(_names(rows[0]), _names(matrix[0]), _names(matrix[1]), _CHUNK_LOGITS[target.platform])

    def run(with_gradients: bool, *arrays: jax.Array) -> Any:
        local = functools.partial(_on_device, split, with_gradients)
        if layout.mesh.size == 1:
            return local(*arrays)
        results = (PartitionSpec(), (rows, matrix) if with_gradients else None)
        return jax.shard_map(
            local, mesh=layout.mesh, in_specs=(rows, matrix, rows, rows), out_specs=results, check_vma=False
        )(*arrays)

    def backward(gradients: tuple[jax.Array, jax.Array], scale: jax.Array) -> tuple[jax.Array | None, ...]:
        return *((scale * gradient).astype(gradient.dtype) for gradient in gradients), None, None

    loss = jax.custom_vjp(lambda *arrays: run(False, *arrays)[0])
    loss.defvjp(lambda *arrays: run(True, *arrays), backward)
    return loss(x, table[...], targets, weights)


def _names(part: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (part,) if isinstance(part, str) else part or ()


def _on_device(
    split: _Split,
    with_gradients: bool,
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array] | None]:
    table = jax.lax.all_gather(table.astype(x.dtype), split.embed, axis=1, tiled=True)
    if split.vocab:
        targets = targets - jax.lax.axis_index(split.vocab) * len(table)
    tokens = targets.size
    chunks = min(-(-tokens * len(table) // split.chunk_logits), tokens)
    size = -(-tokens // chunks)

    def in_chunks(array: jax.Array) -> jax.Array:
        flat = array.reshape(tokens, *array.shape[2:])
        padded = jnp.pad(flat, [(0, chunks * size - tokens)] + [(0, 0)] * (flat.ndim - 1))
        return padded.reshape(chunks, size, *flat.shape[1:])

    def visit(table_gradient: Any, chunk: tuple[jax.Array, ...]) -> tuple[Any, Any]:
        x, targets, weights = chunk
        loss, slope = _chunk_loss(split, x, table, targets, weights)
        if not with_gradients:
            return None, (loss, None)
        table_gradient += jnp.einsum("tv,te->ve", slope, x, preferred_element_type=jnp.float32)
        return table_gradient, (loss, slope @ table)

    start = jnp.zeros(table.shape, jnp.float32) if with_gradients else None
    table_gradient, (losses, x_gradient) = jax.lax.scan(
        visit, start, (in_chunks(x), in_chunks(targets), in_chunks(weights))
    )
    loss = jax.lax.psum(losses.sum(), split.batch)
    if not with_gradients:
        return loss, None
    x_gradient = jax.lax.psum(x_gradient.reshape(chunks * size, -1)[:tokens].reshape(x.shape), split.vocab)
    table_gradient = jax.lax.psum_scatter(table_gradient, split.embed, scatter_dimension=1, tiled=True)
    replicas = tuple(name for name in split.batch if name not in split.embed)
    return loss, (x_gradient, jax.lax.psum(table_gradient, replicas))


def _chunk_loss(
    split: _Split, x: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The chunk's loss, and its derivative by this device's share of the logits."""
    logits = jnp.einsum("te,ve->tv", x, table, preferred_element_type=jnp.float32)
    peak = jax.lax.pmax(logits.max(axis=1), split.vocab)
    odds = jnp.exp(logits - peak[:, None])
    is_here = (targets >= 0) & (targets < len(table))
    picked = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")[:, 0]
    total, picked = jax.lax.psum(jnp.stack([odds.sum(axis=1), jnp.where(is_here, picked, 0)]), split.vocab)
    loss = jnp.sum(weights * (jnp.log(total) + peak - picked))
    is_target = targets[:, None] == jnp.arange(len(table))[None, :]
    slope = odds * (weights / total)[:, None] - jnp.where(is_target, weights[:, None], 0)
    return loss, slope.astype(x.dtype)
