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
from meshwright.ops.weights import gather_share, with_gradient_of
from meshwright.planner.fused import LOSS, Kernel, Split, active_planning
from meshwright.sharding import Weight

_CHUNK_LOGITS = {"cpu": 2**22, "gpu": 2**28, "tpu": 2**27}
# A GPU multiplies slowly where a side is not a multiple of this, as GPT-2's vocabulary is not.
_ALIGNMENT = 16
# On a GPU, reading and writing the logits takes as long as their products would at this width.
_GPU_SOFTMAX_WIDTH = 700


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
        if vocab:
            targets = targets - jax.lax.axis_index(vocab) * len(table)
        if not target.vocabulary_axes:
            if target.platform == "gpu" and columns:
                x, table = _with_gradients_together(x, table)
            table = _whole(table, columns, x.dtype, target.sums_in_f32)
            loss = _loss(vocab, target.platform, x, table, targets, weights, len(table))
            return jax.lax.psum(loss, summed)
        # Each device trades its columns of the table for a share of its rows, and scores all the tokens.
        assert columns == target.vocabulary_axes
        entries, shards = len(table), target.layout.size(columns)
        table = _padded(table.astype(x.dtype), shards * _ALIGNMENT)
        table = jax.lax.all_to_all(table, columns, 0, 1, tiled=True)
        x, targets, weights = jax.lax.all_gather((x, targets, weights), columns, tiled=True)
        first = jax.lax.axis_index(columns) * len(table)
        loss = _loss(vocab + columns, target.platform, x, table, targets - first, weights, entries - first)
        return jax.lax.psum(loss / shards, summed)

    rows, matrix = PartitionSpec(batch or None), PartitionSpec(vocab or None, columns or None)
    inputs = [(x, rows), (table[...], matrix), (targets, rows), (weights, rows)]
    return target.on_each_device(on_device, inputs, PartitionSpec())


def _whole(share: jax.Array, columns: tuple[str, ...], dtype: Any, sums_in_f32: bool) -> jax.Array:
    """Gathers the table in `dtype`. It comes back in the type that its gradient is to be summed in."""

    def gather(share: jax.Array) -> jax.Array:
        return gather_share(share, [(), columns], columns)

    if not sums_in_f32:
        return gather(share.astype(dtype))
    return with_gradient_of(gather(share), gather(share.astype(dtype)).astype(share.dtype))


@jax.custom_vjp
def _with_gradients_together(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """The GPU compiler would scatter the table's gradient last, and hold it whole through every layer."""
    return arrays


_with_gradients_together.defvjp(
    lambda *arrays: (arrays, None), lambda _, gradients: jax.lax.optimization_barrier(gradients)
)


def _padded(table: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(table, ((0, -len(table) % multiple), (0, 0)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(vocab: tuple[str, ...], platform: Platform, *arrays: Any) -> jax.Array:
    return _walk(False, vocab, platform, *arrays)[0]


def _backward(vocab: tuple[str, ...], _: Platform, gradients: Any, scale: jax.Array) -> tuple[Any, ...]:
    # Every device along `vocab` has the whole loss, and so has only its part of the loss's cotangent.
    scale = jax.lax.psum(scale, vocab)
    return *((scale * gradient).astype(gradient.dtype) for gradient in gradients), None, None, None


def _walk(
    with_gradients: bool,
    vocab: tuple[str, ...],
    platform: Platform,
    x: jax.Array,
    given: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    entries: jax.Array | int,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array] | None]:
    """`given` is the table. Its rows from `entries` on are padding."""
    table = _padded(given.astype(x.dtype), _ALIGNMENT if platform == "gpu" else 1)
    tokens = targets.size
    chunks = min(-(-tokens * len(table) // _chunk_logits(platform, table.size)), tokens)
    size = -(-tokens // chunks)
    size += -size % _ALIGNMENT if platform == "gpu" else 0
    is_entry = jnp.arange(len(table)) < jnp.minimum(entries, len(given)) if platform == "gpu" else None
    # On a TPU, summing the table's gradient as its transpose spares transposing the logits.
    is_transposed = platform == "tpu"

    def in_chunks(array: jax.Array) -> jax.Array:
        flat = array.reshape(tokens, *array.shape[targets.ndim :])
        padded = jnp.pad(flat, [(0, chunks * size - tokens)] + [(0, 0)] * (flat.ndim - 1))
        return padded.reshape(chunks, size, *flat.shape[1:])

    def visit(table_gradient: Any, chunk: tuple[jax.Array, ...]) -> tuple[Any, Any]:
        x, targets, weights = chunk
        loss, slope = _chunk_loss(vocab, x, table, targets, weights, is_entry)
        if not with_gradients:
            return None, (loss, None)
        left, right = (
            (x.T, slope) if is_transposed else (cpu.transposed(slope) if platform == "cpu" else slope.T, x)
        )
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
    loss, table_gradient = losses.sum(), table_gradient.astype(given.dtype)
    return loss, (x_gradient, (table_gradient.T if is_transposed else table_gradient)[: len(given)])


def _chunk_logits(platform: Platform, table_size: float) -> int:
    """Each chunk reads the table and its gradient again, which takes long beside few logits."""
    return max(_CHUNK_LOGITS[platform], int(table_size) if platform == "cpu" else 0)


_loss.defvjp(functools.partial(_walk, True), _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _declared(platform: Platform, *arrays: jax.Array) -> jax.Array:
    """The loss as the planner sees it: one kernel, which splits by tokens and by vocabulary."""
    return _as_kernel(0, platform, *arrays)[0]


def _as_kernel(gradients: int, platform: Platform, *arrays: jax.Array) -> list[jax.Array]:
    """The loss, and so many gradients: none, that of `x`, or the table's too."""

    def on_device(split: Split, x: jax.Array, table: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        vocab, (targets, weights) = split.get("v", ()), rest
        if vocab:
            targets = targets - jax.lax.axis_index(vocab) * len(table)
        loss, both = _walk(gradients > 0, vocab, platform, x, table, targets, weights, len(table))
        return [loss / jax.lax.psum(1, vocab), *(both or ())[:gradients]]

    (entries, width), tokens, itemsize = arrays[1].shape, arrays[2].size, arrays[1].dtype.itemsize
    rows = "bs"[: arrays[2].ndim].ljust(arrays[2].ndim, ".")

    def scratch(ways: Mapping[str, int]) -> float:
        own = entries / ways["v"]
        logits = min(own * tokens / ways["b"] / ways.get("s", 1), _chunk_logits(platform, own * width))
        # The table's gradient is summed in f32. On a GPU, the result takes that sum's place, and the logits'
        # gradient is written out. Other compilers keep the table in two orders.
        for_logit, for_table = (4 + itemsize, 4 - itemsize) if platform == "gpu" else (4, 4 + itemsize)
        return for_logit * logits + for_table * own * width * (gradients == 2)

    operands, flops = [rows + ".", "v.", rows, rows], 2.0 * (1 + gradients) * tokens * entries * width
    efficiency = width / (width + _GPU_SOFTMAX_WIDTH) if platform == "gpu" else 1
    return Kernel(LOSS, on_device, operands, ["", *operands[:gradients]], flops, efficiency, scratch)(*arrays)


def _declared_forward(platform: Platform, *arrays: Any) -> tuple[jax.Array, list[jax.Array]]:
    loss, *gradients = _as_kernel(1 + arrays[1].perturbed, platform, *(array.value for array in arrays))
    return loss, gradients


def _declared_backward(_: Platform, gradients: list[jax.Array], scale: jax.Array) -> tuple[Any, ...]:
    return *((scale * each).astype(each.dtype) for each in gradients), *[None] * (4 - len(gradients))


_declared.defvjp(_declared_forward, _declared_backward, symbolic_zeros=True)


def _chunk_loss(
    vocab: tuple[str, ...],
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    is_entry: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """The chunk's loss, and its derivative by this device's share of the logits."""
    logits = jnp.einsum("te,ve->tv", x, table, preferred_element_type=jnp.float32)
    is_here = (targets >= 0) & (targets < (len(table) if is_entry is None else is_entry.sum()))
    picked = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")[:, 0]
    if is_entry is not None:
        logits = jnp.where(is_entry, logits, -jnp.inf)
    peak = jax.lax.pmax(logits.max(axis=1), vocab)
    odds = jnp.exp(logits - peak[:, None])
    total, picked = jax.lax.psum(jnp.stack([odds.sum(axis=1), jnp.where(is_here, picked, 0)]), vocab)
    loss = jnp.sum(weights * (jnp.log(total) + peak - picked))
    is_target = jnp.where(is_here, targets, -1)[:, None] == jnp.arange(len(table))[None, :]
    slope = odds * (weights / total)[:, None] - jnp.where(is_target, weights[:, None], 0)
    return loss, slope.astype(x.dtype)
