"""Lays each array of an Optax state like the parameter that it belongs to."""

import collections
import itertools
import operator
from collections.abc import Iterable

import numpy as np
from jax.sharding import PartitionSpec

from meshwright.sharding.trees import Leaf

# Adafactor's two moments each average over one dimension: the largest, and the second largest.
_FACTORED = {"v_row": -1, "v_col": -2}


class Parameters:
    """Optax mirrors the parameters' tree inside its state, so a state's path ends as its parameter's does."""

    def __init__(self, placed: Iterable[tuple[Leaf, PartitionSpec]]) -> None:
        self._by_ending = collections.defaultdict(list)
        for leaf, spec in placed:
            for start in range(len(leaf.path) + 1):
                self._by_ending[leaf.path[start:]].append((leaf, spec))

    def spec_for(self, state: Leaf) -> PartitionSpec | None:
        """None if no parameter has the state's path and a shape that it could come from."""
        field, *ending = state.path[state.optax_depth - 1 :]
        shape = state.value.shape

        def distance(pair: tuple[Leaf, PartitionSpec]) -> tuple[int, int]:
            """Prefers a parameter in the state's subtree, then the shortest path: `w`, not `decoder/w`."""
            shared = itertools.takewhile(bool, map(operator.eq, pair[0].path, state.path))
            return -sum(shared), len(pair[0].path)

        for parameter, spec in sorted(self._by_ending.get(tuple(ending), ()), key=distance):
            sizes = list(parameter.value.shape)
            parts = [*spec, *[None] * (len(sizes) - len(spec))]
            if field in _FACTORED and len(sizes) > 1:
                averaged = np.argsort(sizes)[_FACTORED[field]]
                del sizes[averaged], parts[averaged]
            history = len(shape) - len(sizes)  # As in L-BFGS, which keeps its last few updates.
            if sizes and history >= 0 and list(shape[history:]) == sizes:
                return PartitionSpec(*[None] * history, *parts)
        return None
