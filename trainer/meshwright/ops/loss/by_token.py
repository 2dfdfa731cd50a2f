"""Each token's log-probability, without all the logits.

A token's cotangent is not known until the backward pass. With a frozen table, the forward pass makes each
token's gradient while its logits are at hand, and the backward pass only scales it. A trained table's
gradient mixes the tokens, so the backward pass makes the logits again.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from meshwright.hardware import Platform
from meshwright.ops.kernel import Implementation, Pass, Split, Trial
from meshwright.ops.loss.chunks import chunked_losses
from meshwright.ops.loss.declaration import LOSS, LossKernel
from meshwright.ops.loss.splits import as_operand, as_rows, split_for, split_vocabulary, traded_axes
from meshwright.sharding import Weight


def log_probabilities(
    x: jax.Array, table: Weight, targets: jax.Array, mask: jax.Array | None = None, temperature: float = 1.0
) -> jax.Array:
    """The log-probability of each target in f32, where the logits are `x @ table.T / temperature`.

    `x` is `[batch, sequence, embed]`, `table` is `[vocab, embed]`, and the others and the result are
    `[batch, sequence]`. `temperature` is a Python number, and is not traced. Tokens where `mask` is false get
    0, and no logits, except to fill the last chunk.
    """
    if not temperature > 0:
        raise ValueError(f"log_probabilities: the temperature is {temperature}. It must be above 0.")
    mask = jnp.broadcast_to(jnp.asarray(True if mask is None else mask, bool), targets.shape)
    x, *others = (as_rows(array, targets) for array in (as_operand(x), targets, mask.astype(jnp.float32)))
    kernel = TokenLossKernel(x.shape[-1], x.dtype.name, temperature=float(temperature))
    losses = kernel(split_for(x, table), x, table[...], *others)
    return jnp.where(mask, -losses.reshape(targets.shape), 0)


@dataclass(frozen=True)
class TokenLossKernel(LossKernel):
    """Each token's weighted cross-entropy."""

    temperature: float = 1.0

    result, name = "bs", f"{LOSS} by token"

    def compute(self, platform: Platform, *operands: Any) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        return chunked_losses(platform, self.z_loss, self.temperature, *operands)

    def on_device(self, chosen: Implementation, split: Split, *arrays: jax.Array) -> jax.Array:
        vocab, operands = split_vocabulary(split, *arrays)
        losses = _differentiable(functools.partial(chosen.function, vocab), vocab)(*operands)
        if traded := traded_axes(split):
            rows = len(arrays[0])
            return jax.lax.dynamic_slice_in_dim(losses, jax.lax.axis_index(traded) * rows, rows)
        return losses

    def in_passes(self, chosen: Implementation, will_run: bool, *arrays: jax.Array) -> jax.Array:
        def one_pass(gradients: int, *arrays: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            def function(split: Split, *arrays: jax.Array) -> list[jax.Array]:
                vocab, operands = split_vocabulary(split, *arrays)
                losses, found = chosen.function(vocab, gradients, *operands)
                return [losses / jax.lax.psum(1, vocab), *found]

            scratch = chosen.backward_scratch if gradients == 2 else chosen.forward_scratch
            results = [self.result, *self.operands[:gradients]]
            declared = Pass(self, chosen, self.name, scratch, self.operands, results, function, 1 + gradients)
            losses, *found = declared(*arrays)
            return losses, found

        return _differentiable(one_pass)(arrays[0], arrays[1].astype(self.dtype), *arrays[2:])

    def reference(self, *arrays: jax.Array) -> jax.Array:
        x, table, targets, weights = arrays
        logarithms = jax.nn.log_softmax(x @ table.astype(x.dtype).T / self.temperature)
        return -weights * jnp.take_along_axis(logarithms, targets[..., None], axis=2)[..., 0]

    def trials(self, chosen: Implementation, platform: Platform) -> Iterator[Trial]:
        """A trained table, and a frozen one."""
        (trial,) = super().trials(chosen, platform)
        x, table = trial.inputs.values()
        cotangent = np.random.default_rng(1).standard_normal(x.shape[:2], np.float32)
        trial = trial._replace(
            name=f"log-probabilities, {self.width} wide, {self.dtype}", cotangent=cotangent
        )
        yield trial
        yield trial._replace(inputs={"inputs": x}, others=[table, *trial.others])


def _differentiable(
    function: Callable[..., tuple[jax.Array, Any]], vocab: tuple[str, ...] = ()
) -> Callable[..., jax.Array]:
    """`function` takes how many gradients to make, and returns the losses and their sum's gradients."""

    def forward(*given: Any) -> tuple[jax.Array, Any]:
        arrays, is_trained = [array.value for array in given], given[1].perturbed
        losses, gradients = function(0 if is_trained else 1, *arrays)
        return losses, (arrays if is_trained else [None] * len(arrays), gradients)

    def backward(saved: Any, cotangent: Any) -> tuple[jax.Array | None, ...]:
        arrays, gradients = saved
        if isinstance(cotangent, SymbolicZero):
            return (None,) * len(arrays)
        # Every device along `vocab` has the whole losses, and so has only its part of their cotangent.
        cotangent = jax.lax.psum(cotangent, vocab)
        if gradients:
            gradients = [(cotangent[..., None] * gradients[0]).astype(gradients[0].dtype)]
        else:
            _, gradients = function(2, *arrays[:3], arrays[3] * cotangent, *arrays[4:])
        return *gradients, *[None] * (len(arrays) - len(gradients))

    run = jax.custom_vjp(lambda *arrays: function(0, *arrays)[0])
    run.defvjp(forward, backward, symbolic_zeros=True)
    return run
