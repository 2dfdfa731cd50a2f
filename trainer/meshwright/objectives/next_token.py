"""Predicts each token from the tokens before it in its document."""

import math

from meshwright import ops
from meshwright.objectives.forward import Forward
from meshwright.objectives.objective import Objective
from meshwright.spec.objective import NextTokenSpec
from meshwright.task.definition import Loss

_LARGEST_EXPONENT = 700.0


class NextToken(NextTokenSpec, Objective):
    def loss(self, forward: Forward) -> Loss:
        batch, z_loss = forward.batch, self.z_loss if forward.is_training else 0.0
        targets, weights = ops.own_tokens(batch.targets), ops.own_tokens(batch.weights)
        total = ops.cross_entropy(forward.hidden, forward.model.output_table, targets, weights, z_loss)
        return Loss(total, batch.weights.sum())

    def eval_metrics(self, loss: float, bytes_per_token: float | None) -> dict[str, float]:
        return perplexities(loss, bytes_per_token)


def perplexities(loss: float, bytes_per_token: float | None) -> dict[str, float]:
    metrics = {"perplexity": math.exp(min(loss, _LARGEST_EXPONENT))}
    if bytes_per_token:
        metrics["bits_per_byte"] = loss / math.log(2) / bytes_per_token
    return metrics
