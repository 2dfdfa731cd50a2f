"""Cross-entropy over the output table."""

from meshwright.ops.loss.declaration import LOSS, LossKernel, cross_entropy

__all__ = ["LOSS", "LossKernel", "cross_entropy"]
