"""Predicts each token from the tokens before it in its document."""

import math

import jax

from meshwright import ops
from meshwright.data import Batch
from meshwright.layers import Decoder
from meshwright.objectives.objective import Objective
from meshwright.spec.objective import ObjectiveSpec
from meshwright.task.definition import Loss

_LARGEST_EXPONENT = 700.0


def _loss(settings: ObjectiveSpec, model: Decoder, batch: Batch, keys: jax.Array | None) -> Loss:
    z_loss = 0.0 if keys is None else settings.z_loss
    total = ops.cross_entropy(model(batch, keys), model.output_table, batch.targets, batch.weights, z_loss)
    return Loss(total, batch.weights.sum())


def _eval_metrics(loss: float, bytes_per_token: float | None) -> dict[str, float]:
    metrics = {"perplexity": math.exp(min(loss, _LARGEST_EXPONENT))}
    if bytes_per_token:
        metrics["bits_per_byte"] = loss / math.log(2) / bytes_per_token
    return metrics


NEXT_TOKEN = Objective(Batch.padding, _loss, _eval_metrics)
