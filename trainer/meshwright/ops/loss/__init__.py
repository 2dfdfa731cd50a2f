"""Cross-entropy over the output table."""

from meshwright.ops.loss.dispatch import LossSizes, cross_entropy

__all__ = ["LossSizes", "cross_entropy"]
