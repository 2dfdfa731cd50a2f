"""The KL divergence between a student's and a frozen teacher's predictions, without all the logits of either.

Tables for one tokenizer may end in different numbers of padding rows. The teacher's further rows are left
out. The student's further rows are tokens that the teacher never predicts: both divergences are then taken
over the rows that both have, and gain `-log` of the student's probability of those rows. That is exactly the
forward divergence, and it keeps the reverse one finite.
"""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from meshwright.hardware import Platform
from meshwright.ops.kernel import Implementation, Split, Trial
from meshwright.ops.loss.chunks import aligned, cross_entropy_of, in_chunks, logits_of
from meshwright.ops.loss.declaration import LOSS, LossKernel
from meshwright.ops.loss.splits import as_operand, as_rows, split_for, split_teacher, split_vocabulary
from meshwright.ops.target import active_target, is_manual
from meshwright.ops.weights import gather_share
from meshwright.sharding import Weight


class Distillation(NamedTuple):
    """Weighted sums over the tokens. Only `total` has a gradient."""

    total: jax.Array
    divergence: jax.Array
    """At the temperature, and times its square."""
    cross_entropy: jax.Array
    """The student's, of the targets, at temperature 1."""


def distillation_loss(
    x: jax.Array,
    table: Weight,
    teacher_x: jax.Array,
    teacher_table: Weight,
    targets: jax.Array,
    weights: jax.Array,
    is_reverse: bool = False,
    temperature: float = 1.0,
    share: float = 0.0,
) -> Distillation:
    """`(1 - share) * divergence + share * cross_entropy`. The arrays are as in `cross_entropy`.

    The divergence is KL(teacher, student), or if it `is_reverse`, KL(student, teacher). The teacher may have
    another width, and gets no gradient.
    """
    x = as_operand(x)
    x, teacher_x, targets, weights = (
        as_rows(array, targets) for array in (x, teacher_x.astype(x.dtype), targets, weights)
    )
    split = {**split_for(x, table), "f": active_target().split_of(teacher_table)[1]}
    rows, shared = _row_for_row(teacher_table, len(table[...]), split["v"], x.dtype)
    kernel = DivergenceKernel(
        x.shape[-1],
        x.dtype.name,
        teacher_width=teacher_x.shape[-1],
        shared=shared,
        is_reverse=is_reverse,
        temperature=temperature,
        share=share,
    )
    sums = kernel(split, x, table[...], targets, weights, *jax.lax.stop_gradient((teacher_x, rows)))
    return Distillation(sums[0], *jax.lax.stop_gradient(sums[1:]))


def _row_for_row(
    teacher: Weight, rows: int, vocab: tuple[str, ...], dtype: np.dtype
) -> tuple[jax.Array, int | None]:
    """The teacher's table with the student's `rows`, and how many it had in all if that is fewer."""
    target, table = active_target(), teacher[...].astype(dtype)
    own, columns = target.split_of(teacher)
    if (len(table), own) == (rows, vocab):
        return table, None
    # The two tables are split at different rows. In manual mode, each is one device's share.
    if is_manual():
        table, wanted = gather_share(table, [own], own), rows * target.layout.size(vocab)
    else:
        table, wanted = target.layout.pin(table, PartitionSpec(None, columns or None)), rows
    shared = len(table) if len(table) < wanted else None
    table = jnp.pad(table, ((0, wanted - shared), (0, 0))) if shared else table[:wanted]
    if is_manual() and vocab:
        table = jax.lax.dynamic_slice_in_dim(table, jax.lax.axis_index(vocab) * rows, rows)
    return table, shared


@dataclass(frozen=True, kw_only=True)
class DivergenceKernel(LossKernel):
    teacher_width: int
    shared: int | None = None
    """How many of the student's rows the teacher has too, if not all."""
    is_reverse: bool = False
    temperature: float = 1.0
    share: float = 0.0

    # The teacher's width is `u` in its hidden states, and `f` in its table. The result is a `Distillation`.
    operands, result = (*LossKernel.operands, "bsu", "vf"), "k"
    name = f"{LOSS} with a teacher"

    @property
    def widths(self) -> tuple[int, ...]:
        return self.width, self.teacher_width

    def split_operands(self, split: Split, *arrays: jax.Array) -> tuple[tuple[str, ...], tuple[Any, ...]]:
        vocab, operands = split_vocabulary(split, *arrays[:4])
        x, table, first = split_teacher(split, *arrays[4:])
        return vocab, (*operands, x, table, (self.shared or 0) - first)

    def compute(self, platform: Platform, *operands: Any) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        vocab, *others, table, shared = operands
        table = aligned(platform, table, self.dtype)
        is_shared = jnp.arange(len(table)) < shared if self.shared else None
        chunk_loss = functools.partial(self._chunk_loss, vocab, table, is_shared)
        losses, gradients = in_chunks(chunk_loss, platform, vocab, *others)
        return self._with_total(*losses.sum(axis=(0, 1))), gradients

    def _with_total(self, divergence: jax.Array, cross_entropy: jax.Array) -> jax.Array:
        total = (1 - self.share) * divergence + self.share * cross_entropy
        return jnp.stack([total, *jax.lax.stop_gradient((divergence, cross_entropy))])

    def _chunk_loss(
        self,
        vocab: tuple[str, ...],
        teacher_table: jax.Array,
        is_shared: jax.Array | None,
        x: jax.Array,
        table: jax.Array,
        targets: jax.Array,
        weights: jax.Array,
        is_entry: jax.Array | None,
        teacher_x: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Each token's weighted divergence and cross-entropy, and the cotangent of the student's logits."""
        logits, temperature = logits_of(x, table), self.temperature
        if is_entry is not None:
            is_shared = is_entry if is_shared is None else is_shared & is_entry
        students, teachers = logits / temperature, logits_of(teacher_x, teacher_table) / temperature
        student, log_sum = _softmax(vocab, students, is_entry)
        teacher, teachers_log_sum = _softmax(vocab, teachers, is_shared)
        if self.is_reverse:
            among_shared, shared_log_sum = _softmax(vocab, students, is_shared)
            log_ratios = students - teachers - (shared_log_sum - teachers_log_sum)
            divergence = jax.lax.psum((among_shared * log_ratios).sum(axis=1, keepdims=True), vocab)
            cotangent = among_shared * (log_ratios - divergence)
            if self.shared:
                divergence += log_sum - shared_log_sum
                cotangent += student - among_shared
        else:
            log_ratios = teachers - students - (teachers_log_sum - log_sum)
            divergence = jax.lax.psum((teacher * log_ratios).sum(axis=1, keepdims=True), vocab)
            cotangent = student - teacher
        cotangent *= ((1 - self.share) * temperature * weights)[:, None]
        plain, plain_cotangent = cross_entropy_of(vocab, 0.0, logits, targets, weights, is_entry)
        if self.share:
            cotangent += self.share * plain_cotangent
        losses = jnp.stack([temperature**2 * weights * divergence[:, 0], plain], axis=1)
        return losses, cotangent.astype(x.dtype)

    def reference(self, *arrays: jax.Array) -> jax.Array:
        x, table, targets, weights, teacher_x, teacher_table = arrays
        teachers = teacher_x.astype(x.dtype) @ teacher_table[: self.shared].astype(x.dtype).T
        teacher = jax.nn.log_softmax(teachers / self.temperature)
        student = jax.nn.log_softmax(x @ table.T / self.temperature)[..., : self.shared]
        on_shared = jax.nn.logsumexp(student, axis=2, keepdims=True)
        student -= on_shared
        first, second = (student, teacher) if self.is_reverse else (teacher, student)
        divergences = (jnp.exp(first) * (first - second)).sum(axis=2) - on_shared[..., 0]
        plain = super().reference(x, table, targets, weights)
        return self._with_total(self.temperature**2 * jnp.sum(weights * divergences), plain)

    def trials(self, chosen: Implementation, platform: Platform) -> Iterator[Trial]:
        (trial,) = super().trials(chosen, platform)
        random, width, (x, table) = np.random.default_rng(1), self.teacher_width, trial.inputs.values()
        teacher_x = random.standard_normal((*x.shape[:2], width), np.float32)
        teacher_table = random.standard_normal((len(table), width), np.float32) * 3 / width**0.5
        yield trial._replace(
            name=f"the divergence from a teacher, {self.width} and {width} wide, {self.dtype}",
            kernel=dataclasses.replace(self, shared=self.shared and len(table) - 100),
            others=[*trial.others, teacher_x.astype(x.dtype), teacher_table.astype(x.dtype)],
            cotangent=np.ones(len(Distillation._fields), np.float32),
        )


def _softmax(
    vocab: tuple[str, ...], logits: jax.Array, is_entry: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """This device's share of the probabilities, and the `logsumexp` of all logits as `[tokens, 1]`."""
    if is_entry is not None:
        logits = jnp.where(is_entry, logits, -jnp.inf)
    peak = jax.lax.pmax(logits.max(axis=1), vocab)[:, None]
    exponentials = jnp.exp(logits - peak)
    total = jax.lax.psum(exponentials.sum(axis=1), vocab)[:, None]
    return exponentials * (1 / total), jnp.log(total) + peak
