"""The operations on the output table. None of them holds all the logits."""

from meshwright.ops.loss.by_token import log_probabilities
from meshwright.ops.loss.declaration import LOSS, LossKernel, cross_entropy
from meshwright.ops.loss.divergence import distillation_loss

__all__ = ["LOSS", "LossKernel", "cross_entropy", "distillation_loss", "log_probabilities"]
