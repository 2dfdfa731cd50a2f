"""Cross-entropy that never holds all the logits.

Each device walks over its tokens in chunks. The loss is the end of the forward pass, so a chunk's gradients
are made right away, while its logits are at hand, and nothing is computed twice.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from meshwright.hardware import Platform
from meshwright.ops import cpu
from meshwright.ops.target import active_target, is_manual
from meshwright.ops.uses import note_use
from meshwright.ops.weights import gather_share
from meshwright.planner.fused import Kernel, Split, active_planning
from meshwright.sharding import Weight

_CHUNK_LOGITS = {"cpu": 2**22, "gpu": 2**27, "tpu": 2**27}


@dataclass(frozen=True)
class LossSizes:
    width: int
    dtype: str


def cross_entropy(x: jax.Array, table: Weight, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted sum of each token's loss, where the logits are `x @ table.T`.

    `x` is `[batch, sequence, embed]`, `table` is `[vocab, embed]`, and the others are `[batch, sequence]`.
    """
    target = active_target()
    note_use(LossSizes(x.shape[-1], x.dtype.name))
    if active_planning():
        return _declared(target.platform, x, table[...].astype(x.dtype), targets, weights)
    vocab, columns = target.split_of(table)
    batch = target.layout.mesh_axes("batch")
    # In manual mode a loss is that of the device's own rows, and the step sums them.
    summed = () if is_manual() else batch

    def on_device(x: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        table = gather_share(table.astype(x.dtype), [(), columns], columns)
        if vocab:
            targets = targets - jax.lax.axis_index(vocab) * len(table)
        loss = _loss(vocab, target.platform, x, table, targets, weights)
        return jax.lax.psum(loss, summed)

    rows, matrix = PartitionSpec(batch or None), PartitionSpec(vocab or None, columns or None)
    inputs = [(x, rows), (table[...], matrix), (targets, rows), (weights, rows)]
    return target.on_each_device(on_device, inputs, PartitionSpec())


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(vocab: tuple[str, ...], platform: Platform, *arrays: jax.Array) -> jax.Array:
    return _walk(False, vocab, platform, *arrays)[0]


def _backward(vocab: tuple[str, ...], _: Platform, gradients: Any, scale: jax.Array) -> tuple[Any, ...]:
    # Every device along `vocab` has the whole loss, and so has only its part of the loss's cotangent.
    scale = jax.lax.psum(scale, vocab)
    return *((scale * gradient).astype(gradient.dtype) for gradient in gradients), None, None


def _walk(
    with_gradients: bool,
    vocab: tuple[str, ...],
    platform: Platform,
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array] | None]:
    tokens = targets.size
    chunks = min(-(-tokens * len(table) // _chunk_logits(platform, table.size)), tokens)
    size = -(-tokens // chunks)
    # Summing the table's gradient as its transpose spares transposing the logits. A CPU then loses more
    # in turning the sum back.
    is_transposed = platform != "cpu"

    def in_chunks(array: jax.Array) -> jax.Array:
        flat = array.reshape(tokens, *array.shape[targets.ndim :])
        padded = jnp.pad(flat, [(0, chunks * size - tokens)] + [(0, 0)] * (flat.ndim - 1))
        return padded.reshape(chunks, size, *flat.shape[1:])

    def visit(table_gradient: Any, chunk: tuple[jax.Array, ...]) -> tuple[Any, Any]:
        x, targets, weights = chunk
        loss, slope = _chunk_loss(vocab, x, table, targets, weights)
        if not with_gradients:
            return None, (loss, None)
        left, right = (x.T, slope) if is_transposed else (cpu.transposed(slope), x)
        table_gradient += jnp.matmul(left, right, preferred_element_type=jnp.float32)
        return table_gradient, (loss, cpu.matmul(slope, table) if platform == "cpu" else slope @ table)

    start = (
        jnp.zeros(table.shape[::-1] if is_transposed else table.shape, jnp.float32)
        if with_gradients
        else None
    )
    table_gradient, (losses, x_gradient) = jax.lax.scan(
        visit, start, (in_chunks(x), in_chunks(targets), in_chunks(weights))
    )
    if table_gradient is None:
        return losses.sum(), None
    x_gradient = x_gradient.reshape(chunks * size, -1)[:tokens].reshape(x.shape)
    loss, table_gradient = losses.sum(), table_gradient.astype(table.dtype)
    return loss, (x_gradient, table_gradient.T if is_transposed else table_gradient)


def _chunk_logits(platform: Platform, table_size: float) -> int:
    """Each chunk reads the table and its gradient again, which on a CPU takes long beside few logits."""
    return max(_CHUNK_LOGITS[platform], int(table_size) if platform == "cpu" else 0)


_loss.defvjp(functools.partial(_walk, True), _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _declared(platform: Platform, *arrays: jax.Array) -> jax.Array:
    """The loss as the planner sees it: one kernel, which splits by tokens and by vocabulary."""
    return _as_kernel(False, platform, *arrays)[0]


def _as_kernel(with_gradients: bool, platform: Platform, *arrays: jax.Array) -> tuple[jax.Array, Any]:
    def on_device(split: Split, x: jax.Array, table: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        vocab, (targets, weights) = split.get("v", ()), rest
        if vocab:
            targets = targets - jax.lax.axis_index(vocab) * len(table)
        loss, gradients = _walk(with_gradients, vocab, platform, x, table, targets, weights)
        return [loss / jax.lax.psum(1, vocab), *(gradients or ())]

    (entries, width), tokens = arrays[1].shape, arrays[2].size
    rows = "bs"[: arrays[2].ndim].ljust(arrays[2].ndim, ".")

    def scratch(ways: Mapping[str, int]) -> float:
        own = entries / ways["v"]
        logits = min(own * tokens / ways["b"] / ways.get("s", 1), _chunk_logits(platform, own * width))
        # The table's gradient is summed in f32, and the compiler keeps the table in two orders.
        return 4 * logits + (4 + arrays[1].dtype.itemsize) * own * width * with_gradients

    operands, flops = (
        [rows + ".", "v.", rows, rows],
        (6.0 if with_gradients else 2.0) * tokens * entries * width,
    )
    results = ["", *operands[: 2 * with_gradients]]
    loss, *gradients = Kernel("cross-entropy", on_device, operands, results, flops, scratch=scratch)(*arrays)
    return loss, gradients


_declared.defvjp(functools.partial(_as_kernel, True), functools.partial(_backward, ()))


def _chunk_loss(
    vocab: tuple[str, ...], x: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The chunk's loss, and its derivative by this device's share of the logits."""
    logits = jnp.einsum("te,ve->tv", x, table, preferred_element_type=jnp.float32)
    peak = jax.lax.pmax(logits.max(axis=1), vocab)
    odds = jnp.exp(logits - peak[:, None])
    is_here = (targets >= 0) & (targets < len(table))
    picked = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")[:, 0]
    total, picked = jax.lax.psum(jnp.stack([odds.sum(axis=1), jnp.where(is_here, picked, 0)]), vocab)
    loss = jnp.sum(weights * (jnp.log(total) + peak - picked))
    is_target = targets[:, None] == jnp.arange(len(table))[None, :]
    slope = odds * (weights / total)[:, None] - jnp.where(is_target, weights[:, None], 0)
    return loss, slope.astype(x.dtype)
