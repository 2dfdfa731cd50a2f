"""The seed and the optimizer's numbers. They are inputs of the programs, so that jobs can share those."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from meshwright.spec import JobSpec

_COUNTS = 4

Packed = tuple[Any, Any]
"""Two vectors: the integers and the floats."""


class Numbers(NamedTuple):
    """Python's numbers on the host, and scalars in a trace. The first `_COUNTS` are integers."""

    seed: Any
    peak_step: Any
    decay_start: Any
    decay_length: Any
    learning_rate: Any
    final_learning_rate: Any
    beta1: Any
    beta2: Any
    weight_decay: Any
    clip_norm: Any
    """Infinite if clipping is off."""

    @classmethod
    def of(cls, spec: JobSpec) -> "Numbers":
        optimizer = spec.optimizer
        start, end = optimizer.decay_span(spec.steps)
        return cls(
            spec.training.seed,
            optimizer.peak_step(spec.steps),
            start,
            end - start,
            optimizer.learning_rate,
            optimizer.final_learning_rate,
            optimizer.beta1,
            optimizer.beta2,
            optimizer.weight_decay,
            optimizer.clip_norm or math.inf,
        )

    @classmethod
    def unpack(cls, packed: Packed) -> "Numbers":
        """The floats are weakly typed, as Python's are, so that they leave 16-bit weights in 16 bits."""
        counts, floats = packed
        return cls(*counts, *(jax.lax.full_like(0.0, number) for number in floats))

    def abstract(self, whole: NamedSharding) -> Packed:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), self._pack())

    def place(self, whole: NamedSharding) -> Packed:
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, whole, lambda _: x), self._pack())

    def _pack(self) -> Packed:
        with np.errstate(over="ignore"):  # A `clip_norm` beyond f32 becomes infinite, which is right.
            floats = np.array(self[_COUNTS:], jax.dtypes.canonicalize_dtype(float))
        return np.array(self[:_COUNTS], np.int32), floats
