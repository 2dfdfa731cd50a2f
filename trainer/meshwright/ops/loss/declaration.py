"""The loss's declaration: it splits by tokens and by vocabulary."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from meshwright.hardware import Platform
from meshwright.ops.kernel import Implementation, Kernel, Pass, Split, Trial
from meshwright.ops.loss.chunks import chunk_logits, chunked_losses
from meshwright.ops.loss.splits import as_operand, as_rows, split_for, split_vocabulary, traded_axes
from meshwright.ops.target import Target
from meshwright.sharding import Weight

LOSS = "cross-entropy"
"""The first word of a loss's pass in the planner's graph. The second operand is the output table."""

# On a GPU, reading and writing the logits takes as long as their products would at this width.
_GPU_SOFTMAX_WIDTH = 700
_TRIAL_TOKENS, _TRIAL_VOCABULARY = 1100, 4099


def cross_entropy(
    x: jax.Array, table: Weight, targets: jax.Array, weights: jax.Array, z_loss: float = 0.0
) -> jax.Array:
    """The weighted sum of each token's loss, where the logits are `x @ table.T`.

    `x` is `[batch, sequence, embed]`, `table` is `[vocab, embed]`, and the others are `[batch, sequence]`.
    Each token's loss gains `z_loss * logsumexp(logits)**2`. `z_loss` is a Python number, and is not traced.
    Tokens whose weight is 0 get no logits, except to fill the last chunk.
    """
    x, targets, weights = (as_rows(array, targets) for array in (as_operand(x), targets, weights))
    kernel = LossKernel(x.shape[-1], x.dtype.name, z_loss)
    return kernel(split_for(x, table), x, table[...], targets, weights)


@dataclass(frozen=True)
class LossKernel(Kernel):
    width: int
    dtype: str
    z_loss: float = 0.0

    # FSDP splits the table's width, `e`, and not that of `x`, `w`.
    operands: ClassVar[Sequence[str]] = ("bsw", "ve", "bs", "bs")
    result, splits = "", "bsv"
    tolerance = 0.002
    name: ClassVar[str] = LOSS

    @property
    def widths(self) -> tuple[int, ...]:
        """That of each model whose logits it makes."""
        return (self.width,)

    def split_operands(self, split: Split, *arrays: jax.Array) -> tuple[tuple[str, ...], tuple[Any, ...]]:
        return split_vocabulary(split, *arrays)

    def implementations(self, target: Target) -> list[Implementation]:
        is_gpu, width, itemsize = target.platform == "gpu", self.width, jnp.dtype(self.dtype).itemsize
        # The table's gradient is summed in f32. On a GPU, the result takes that sum's place, and the logits'
        # gradient is written out. Other compilers keep the table in two orders.
        for_logit, for_table = (4 + itemsize, 4 - itemsize) if is_gpu else (4, 4 + itemsize)
        models, widths = len(self.widths), sum(self.widths)
        # A teacher's logits are f32 too. A CPU also writes out each array that it sums.
        for_logit += (16 if target.platform == "cpu" else 4) * (models - 1)

        def scratch(_: Kernel, rows: float, length: float, entries: float, gradients: int = 1) -> float:
            whole, most = rows * length * entries, chunk_logits(target.platform, entries, width, gradients)
            # The chunks are of one size, at or below the most. With a teacher, the difference is large.
            logits = whole / math.ceil(whole / most) if models > 1 else min(whole, most)
            return for_logit * logits + (for_table * entries * width if gradients == 2 else 0)

        chunked = Implementation(
            "chunked",
            functools.partial(self.compute, target.platform),
            flops=lambda _, rows, length, entries: 2.0 * rows * length * entries * widths,
            backward=2 * width / widths,
            efficiency=widths / (widths + models * _GPU_SOFTMAX_WIDTH) if is_gpu else 1,
            forward_scratch=scratch,
            backward_scratch=functools.partial(scratch, gradients=2),
        )
        return [chunked]

    def compute(self, platform: Platform, *operands: Any) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """Takes `in_chunks`'s operands from `vocab` on, and returns the result and the gradients."""
        losses, gradients = chunked_losses(platform, self.z_loss, 1.0, *operands)
        return losses.sum(), gradients

    def on_device(self, chosen: Implementation, split: Split, *arrays: jax.Array) -> jax.Array:
        vocab, operands = self.split_operands(split, *arrays)
        run = _differentiable(functools.partial(chosen.function, vocab), len(operands), vocab)
        # Devices that traded the table's columns have scored the same tokens, which must count once.
        loss, traded = run(*operands), traded_axes(split)
        others = split.get("b", ()) + split.get("s", ())
        return jax.lax.psum(loss / jax.lax.axis_size(traded) if traded else loss, others)

    def in_passes(self, chosen: Implementation, will_run: bool, *arrays: jax.Array) -> jax.Array:
        def one_pass(gradients: int, *arrays: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            def function(split: Split, *arrays: jax.Array) -> list[jax.Array]:
                vocab, operands = self.split_operands(split, *arrays)
                loss, found = chosen.function(vocab, gradients, *operands)
                return [loss / jax.lax.psum(1, vocab), *found]

            scratch = chosen.backward_scratch if gradients == 2 else chosen.forward_scratch
            results, work = [self.result, *self.operands[:gradients]], 1 + chosen.backward * gradients / 2
            loss, *found = Pass(self, chosen, self.name, scratch, self.operands, results, function, work)(
                *arrays
            )
            return loss, found

        return _differentiable(one_pass, len(arrays))(arrays[0], arrays[1].astype(self.dtype), *arrays[2:])

    def reference(self, *arrays: jax.Array) -> jax.Array:
        x, table, targets, weights = arrays
        logits = x @ table.T
        log_sums = jax.nn.logsumexp(logits, axis=2)
        picked = jnp.take_along_axis(logits, targets[..., None], axis=2)[..., 0]
        return jnp.sum(weights * (log_sums - picked + self.z_loss * log_sums**2))

    def trials(self, chosen: Implementation, platform: Platform) -> Iterator[Trial]:
        random, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        x = random.standard_normal((1, _TRIAL_TOKENS, self.width), np.float32)
        table = random.standard_normal((_TRIAL_VOCABULARY, self.width), np.float32) * 3 / self.width**0.5
        targets = random.integers(_TRIAL_VOCABULARY, size=x.shape[:2], dtype=np.int32)
        inputs = {"inputs": x.astype(dtype), "table": table.astype(dtype)}
        others = [targets, random.random(x.shape[:2], np.float32) * (random.random(x.shape[:2]) < 0.7)]
        yield Trial(f"{LOSS}, {self.width} wide, {dtype}", self, inputs, others, np.ones((), np.float32))


def _differentiable(
    function: Callable[..., tuple[jax.Array, Any]], operands: int, vocab: tuple[str, ...] = ()
) -> Callable[..., jax.Array]:
    """`function` takes how many of its operands need a gradient, and returns the loss and those gradients.

    The loss may be the first entry of a vector. The other entries then have no gradient.
    """

    def forward(*arrays: Any) -> tuple[jax.Array, Any]:
        return function(2 if arrays[1].perturbed else 1, *(array.value for array in arrays))

    def backward(gradients: Any, cotangent: Any) -> tuple[jax.Array | None, ...]:
        if isinstance(cotangent, SymbolicZero):
            return (None,) * operands
        # Every device along `vocab` has the whole loss, and so has only its part of the loss's cotangent.
        cotangent = jax.lax.psum(jnp.ravel(cotangent)[0], vocab)
        scaled = [(cotangent * gradient).astype(gradient.dtype) for gradient in gradients]
        return *scaled, *[None] * (operands - len(scaled))

    run = jax.custom_vjp(lambda *arrays: function(0, *arrays)[0])
    run.defvjp(forward, backward, symbolic_zeros=True)
    return run
