"""The loss as the planner sees it: one kernel, which splits by tokens and by vocabulary."""

import functools
from collections.abc import Mapping
from typing import Any

import jax

from meshwright.hardware import Platform
from meshwright.ops.loss.chunks import chunk_logits, walk
from meshwright.planner.graph.kernels import LOSS, Kernel, Split

# On a GPU, reading and writing the logits takes as long as their products would at this width.
_GPU_SOFTMAX_WIDTH = 700


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def declared(platform: Platform, z_loss: float, *arrays: jax.Array) -> jax.Array:
    return _as_kernel(0, platform, z_loss, *arrays)[0]


def _as_kernel(gradients: int, platform: Platform, z_loss: float, *arrays: jax.Array) -> list[jax.Array]:
    """The loss, and so many gradients: none, that of `x`, or the table's too."""

    def on_device(split: Split, x: jax.Array, table: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        vocab, (targets, weights) = split.get("v", ()), rest
        if vocab:
            targets = targets - jax.lax.axis_index(vocab) * len(table)
        loss, both = walk(gradients > 0, vocab, platform, z_loss, x, table, targets, weights, len(table))
        return [loss / jax.lax.psum(1, vocab), *(both or ())[:gradients]]

    (entries, width), tokens, itemsize = arrays[1].shape, arrays[2].size, arrays[1].dtype.itemsize
    rows = "bs"[: arrays[2].ndim].ljust(arrays[2].ndim, ".")

    def scratch(ways: Mapping[str, int]) -> float:
        own = entries / ways["v"]
        logits = min(own * tokens / ways["b"] / ways.get("s", 1), chunk_logits(platform, own * width))
        # The table's gradient is summed in f32. On a GPU, the result takes that sum's place, and the logits'
        # gradient is written out. Other compilers keep the table in two orders.
        for_logit, for_table = (4 + itemsize, 4 - itemsize) if platform == "gpu" else (4, 4 + itemsize)
        return for_logit * logits + for_table * own * width * (gradients == 2)

    operands, flops = [rows + ".", "v.", rows, rows], 2.0 * (1 + gradients) * tokens * entries * width
    efficiency = width / (width + _GPU_SOFTMAX_WIDTH) if platform == "gpu" else 1
    return Kernel(LOSS, on_device, operands, ["", *operands[:gradients]], flops, efficiency, scratch)(*arrays)


def _declared_forward(platform: Platform, z_loss: float, *arrays: Any) -> tuple[jax.Array, list[jax.Array]]:
    loss, *gradients = _as_kernel(
        1 + arrays[1].perturbed, platform, z_loss, *(array.value for array in arrays)
    )
    return loss, gradients


def _declared_backward(
    _: Platform, __: float, gradients: list[jax.Array], scale: jax.Array
) -> tuple[Any, ...]:
    return *((scale * each).astype(each.dtype) for each in gradients), *[None] * (4 - len(gradients))


declared.defvjp(_declared_forward, _declared_backward, symbolic_zeros=True)
