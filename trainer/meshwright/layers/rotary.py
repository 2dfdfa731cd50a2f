"""The angles by which rotary positions turn each token's queries and keys."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright import ops
from meshwright.families import Rotary


def rotation_of(
    rotary: Rotary, positions: jax.Array, segment_ids: jax.Array, last: jax.Array | None = None
) -> ops.Rotation:
    """Takes whole rows, and gives the rotation of the device's own tokens.

    `last` is the last position in each token's document. It is needed if that is not among `positions`.
    """
    scaling, amplitude, plain = rotary.scaling, rotary.amplitude, rotary_frequencies(rotary)
    if scaling and scaling.kind == "yarn" and scaling.factor > 1:  # YaRN makes queries and keys longer.
        amplitude *= 1 + 0.1 * math.log(scaling.factor)
    frequencies: Any = plain / np.array(rotary.slowdowns or 1)
    if rotary.long_after is None:
        return ops.rotation(ops.own_tokens(positions), frequencies, amplitude)
    # Each document goes by its own length, so that the others in its row change nothing.
    if last is None:
        index = jnp.arange(positions.shape[1])
        is_last = jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (0, 1)), constant_values=True)
        last = positions - index + jax.lax.cummin(jnp.where(is_last, index, len(index)), axis=1, reverse=True)
    is_long = ops.own_tokens(jnp.broadcast_to(last >= rotary.long_after, positions.shape))[:, :, None, None]
    frequencies = jnp.where(is_long, plain / rotary.long_slowdowns, frequencies)
    return ops.rotation(ops.own_tokens(positions), frequencies, amplitude)


def rotary_frequencies(rotary: Rotary) -> np.ndarray:
    """Radians a position, for each pair of features."""
    pairs = np.arange(rotary.width // 2)
    frequencies = rotary.theta ** -(pairs / len(pairs))
    if (scaling := rotary.scaling) is None:
        return frequencies
    turns = scaling.original_length * frequencies / (2 * np.pi)
    bounds = np.array([scaling.low_frequency_factor, scaling.high_frequency_factor])
    if scaling.kind == "llama3":
        return frequencies * np.interp(turns, bounds, [1 / scaling.factor, 1])
    if scaling.kind == "linear":
        return frequencies / scaling.factor
    # YaRN blends by the pair's number, between the pairs that turn as often as the bounds say.
    last, first = len(pairs) * np.log(turns[0] / bounds) / np.log(rotary.theta)
    first, last = max(np.floor(first), 0), min(np.ceil(last), rotary.width - 1)
    stretched = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    return frequencies * (1 - stretched + stretched / scaling.factor)
