"""A model's pass over a batch, which is what an objective's loss is given."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from meshwright import ops
from meshwright.data import Batch
from meshwright.data.rows import MOST_GROUPS
from meshwright.layers import Decoder
from meshwright.layers.decoder import Sums
from meshwright.objectives.frozen import reference_of, teacher_of
from meshwright.ops.attention.documents import document_numbers


@dataclass(frozen=True)
class Forward:
    """In manual mode, the arrays have the device's own rows."""

    model: Decoder
    batch: Batch
    hidden: jax.Array
    """The last hidden states, `[batch, sequence, embed]`. In manual mode, of the device's own tokens."""
    sums: Sums
    branches: ops.Branches | None
    """Where the answers lie, if they share their prompts."""
    is_training: bool
    notes: Any = None
    """What the objective's `Annotator` added to the rows."""

    @classmethod
    def run(
        cls,
        model: Decoder,
        batch: Batch,
        keys: jax.Array | None = None,
        branching: ops.Branching | None = None,
        notes: Any = None,
    ) -> "Forward":
        """Training passes a key for each row, and evaluation none."""
        branches = ops.branches_of(batch.segment_ids, batch.positions, branching) if branching else None
        return cls(model, batch, *model.with_sums(batch, keys, branches), branches, keys is not None, notes)

    def of(self, frozen: Decoder) -> "Forward":
        """Another model's pass over the same batch, with no dropout and no gradient."""
        frozen = jax.lax.stop_gradient(frozen)
        return Forward(
            frozen, self.batch, *frozen.with_sums(self.batch, None, self.branches), self.branches, False
        )

    def reference(self) -> "Forward":
        return self.of(reference_of(self.model))

    def teacher(self) -> "Forward":
        return self.of(teacher_of(self.model))

    def log_probabilities(self, temperature: float = 1.0) -> jax.Array:
        """`[batch, sequence]` in f32: that of each target, and 0 where its weight is 0."""
        targets, weights = ops.own_tokens(self.batch.targets), ops.own_tokens(self.batch.weights)
        table = self.model.output_table
        return ops.whole_rows(ops.log_probabilities(self.hidden, table, targets, weights != 0, temperature))

    def sum_by_answer(self, values: jax.Array) -> jax.Array:
        """From `[batch, sequence]` to `[batch, groups, answers]`. In a pair, the chosen answer is first.

        A row may have fewer groups. The others' sums are 0, also in `sum_by_answer(batch.weights)`.
        """
        assert self.branches is not None, "sum_by_answer needs records = 'pairs'."
        batch, count = self.batch, self.branches.places.shape[1]
        slots = (document_numbers(batch.segment_ids) - 1) * count + self.branches.answers
        is_in = jnp.where(batch.segment_ids > 0, slots, -1)[:, :, None] == jnp.arange(MOST_GROUPS * count)
        return jnp.where(is_in, values[:, :, None], 0).sum(axis=1).reshape(len(values), MOST_GROUPS, count)
