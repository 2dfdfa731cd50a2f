"""The names by which a remat policy keeps results."""

BLOCK_INPUT = "block_input"
ATTENDED = "attended"
"""Attention's result, and the sums of its softmax."""
MIXER, FEED_FORWARD = "mixer_projection", "feed_forward_projection"
"""The results of a layer's projections."""
