"""Learns a frozen teacher's prediction of each token."""

import functools
from typing import Any, ClassVar

import jax.numpy as jnp

from meshwright import ops
from meshwright.data import Batch
from meshwright.objectives.forward import Forward
from meshwright.objectives.frozen import teacher_architecture
from meshwright.objectives.model_task import mean_keys_seen
from meshwright.objectives.next_token import perplexities
from meshwright.objectives.objective import Objective
from meshwright.spec import JobSpec
from meshwright.spec.objective import DistillSpec
from meshwright.task.definition import Loss


class Distill(DistillSpec, Objective):
    eval_basis: ClassVar[str] = "next_token_loss"

    def loss(self, forward: Forward) -> Loss:
        batch, teacher = forward.batch, forward.teacher()
        sums = ops.distillation_loss(
            forward.hidden,
            forward.model.output_table,
            teacher.hidden,
            teacher.model.output_table,
            ops.own_tokens(batch.targets),
            ops.own_tokens(batch.weights),
            is_reverse=self.divergence == "reverse",
            temperature=self.temperature,
            share=self.next_token_share,
        )
        metrics = {"divergence": sums.divergence, "next_token_loss": sums.cross_entropy}
        return Loss(sums.total, batch.weights.sum(), metrics)

    def eval_metrics(self, loss: float, bytes_per_token: float | None) -> dict[str, float]:
        return perplexities(loss, bytes_per_token)

    def frozen_flops(self, spec: JobSpec, batch: Batch | None) -> Any:
        flops = functools.partial(teacher_architecture(spec).flops_per_token, spec.row_length, is_frozen=True)
        if batch is None:
            return spec.row_length * flops()
        return spec.row_length * flops(functools.partial(mean_keys_seen, batch), jnp.mean(batch.weights != 0))
