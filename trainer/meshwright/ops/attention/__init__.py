"""Causal attention that stays inside each document, on the best kernel for the chip."""

from meshwright.ops.attention.declaration import AttentionKernel, attend

__all__ = ["AttentionKernel", "attend"]
