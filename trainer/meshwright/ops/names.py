"""The names by which a remat policy keeps a kernel's results."""

ATTENDED = "attended"
"""Attention's result, and the sums of its softmax."""
