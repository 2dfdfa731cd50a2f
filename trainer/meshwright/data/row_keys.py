"""Random keys for a task's rows, made on the host with NumPy, so that reading a batch needs no device."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

EVALUATION_SEED = 2**63
"""No job has this seed. Held-out rows have the same keys at every evaluation of every job."""

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def keys_at(seed: int, positions: np.ndarray) -> np.ndarray:
    """`uint32[len(positions), 2]`, which both `jax.random` and `np.random.default_rng` take row by row.

    They are the outputs of SplitMix64 at those positions, so no two positions of one seed share a key.
    """
    start = _mixed(np.array([seed], np.uint64))
    words = _mixed(start + (positions.astype(np.uint64) + np.uint64(1)) * _GOLDEN_RATIO)
    return np.stack([words >> np.uint64(32), words], axis=-1).astype(np.uint32)


def takes_keys(read: Callable[..., Any]) -> bool:
    """Whether a batch function needs a second argument. One with a default is the function's own."""

    def takes(count: int, follow_wrapped: bool = True) -> bool:
        try:
            inspect.signature(read, follow_wrapped=follow_wrapped).bind(*[None] * count)
        except (TypeError, ValueError):
            return False
        return True

    if takes(1) or not takes(2):
        return False
    # A decorator may supply the second argument itself, and still show the signature of what it wraps.
    return takes(2, follow_wrapped=False) or not takes(1, follow_wrapped=False)


def _mixed(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
