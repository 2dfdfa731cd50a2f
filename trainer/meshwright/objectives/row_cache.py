"""Keeps what a frozen model made of each row, so that no epoch, evaluation or restart computes it again.

A row is known by a hash of its content, so the cache stays right when a resume changes the data.
"""

import hashlib
import math
import struct

import numpy as np
from jax.experimental import multihost_utils

from meshwright.data import Batch
from meshwright.layers import Decoder
from meshwright.objectives.annotator import Annotated, Annotator, Attempt
from meshwright.objectives.objective import AnnotatedBatch

_HEAD = struct.Struct("<16sH")
"""A saved entry is the row's hash and a count, and then that many f32 values. The others are 0."""


class RowCache(Annotator):
    """A batch's notes are `Objective.measure` of its rows, each of the given shape."""

    def __init__(self, attempt: Attempt, shape: tuple[int, ...]) -> None:
        self._attempt, self._shape = attempt, shape
        self._entries, self._offsets, offset = bytearray(attempt.saved or b""), dict[bytes, int](), 0
        while offset < len(self._entries):
            key, count = _HEAD.unpack_from(self._entries, offset)
            self._offsets[key], offset = offset, offset + _HEAD.size + 4 * count

    def for_step(self, step: int, model: Decoder, batch: Batch) -> Annotated:
        return Annotated(self.for_evaluation(model, batch))

    def for_evaluation(self, model: Decoder, batch: Batch) -> AnnotatedBatch:
        rows = Batch(*multihost_utils.process_allgather(tuple(batch), tiled=True))
        keys = [hashlib.blake2b(b"".join(row), digest_size=16).digest() for row in zip(*rows, strict=True)]
        new = {key: number for number, key in enumerate(keys) if key not in self._offsets}
        if new:
            assert self._attempt.measure is not None
            is_new = np.isin(np.arange(len(keys)), [*new.values()])[:, None]
            measured = self._attempt.measure(model, Batch(*(np.where(is_new, x, 0) for x in rows)))
            for key, number in new.items():
                values = np.trim_zeros(measured[number].ravel(), "b").astype("<f4")
                self._offsets[key] = len(self._entries)
                self._entries += _HEAD.pack(key, len(values)) + values.tobytes()
        notes = np.zeros((len(keys), math.prod(self._shape)), np.float32)
        for own, offset in zip(notes, map(self._offsets.__getitem__, keys), strict=True):
            start, count = offset + _HEAD.size, _HEAD.unpack_from(self._entries, offset)[1]
            own[:count] = np.frombuffer(self._entries[start : start + 4 * count], "<f4")
        return AnnotatedBatch(batch, self._attempt.place(notes.reshape(-1, *self._shape)))

    def save(self) -> bytes:
        return bytes(self._entries)
