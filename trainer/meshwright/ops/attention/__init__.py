"""Causal attention that stays inside each document, on the best kernel for the chip."""

from meshwright.ops.attention.dispatch import attend

__all__ = ["attend"]
