"""A checkpoint's weights in f32, or their moving averages, read on the host a few layers at a time."""

import functools
import math
import tempfile
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.checkpoint import chunks, streaming
from meshwright.checkpoint.names import evaluated_name
from meshwright.families import Architecture
from meshwright.families.storage import CODES, SCALES
from meshwright.ops.quantized import dequantize
from meshwright.storage import Checkpoint
from meshwright.storage.threads import in_parallel

_LARGEST_IN_MEMORY = 2**30

_dequantize = jax.jit(dequantize, static_argnums=2)


class CheckpointWeights:
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self._checkpoint, self._architecture = checkpoint, architecture

    def each_layer(self, name: str, stacks: int = 0) -> Iterator[np.ndarray]:
        for layer in self.layers(name):
            yield from layer.reshape(-1, *layer.shape[stacks:])

    def layers(self, name: str) -> Iterator[np.ndarray]:
        """A stacked weight's layers, or any other weight whole. A quantized matrix comes as it was used."""
        if f"parameters.{name}{CODES}" not in self._checkpoint.manifest().arrays:
            return map(functools.partial(np.asarray, dtype=np.float32), self._stored_layers(name))
        matrix = next(each for each in self._architecture.parameters() if each.name == name)
        pairs = zip(self._stored_layers(name + CODES), self._stored_layers(name + SCALES), strict=True)
        return (np.asarray(_dequantize(*pair, len(matrix.stacks) + len(matrix.inputs) - 1)) for pair in pairs)

    def _stored_layers(self, name: str) -> Iterator[np.ndarray]:
        stored = evaluated_name(f"parameters.{name}", self._checkpoint.manifest().arrays)
        shape = self._checkpoint.manifest().arrays[stored].shape
        chunk = chunks.stored_chunk(self._checkpoint, stored)
        if not name.startswith("layers"):
            yield self._read(stored, tuple(map(range, shape)), chunk)
            return
        for first in range(0, shape[0], chunk[0]):
            layers = range(first, min(first + chunk[0], shape[0]))
            yield from self._read(stored, (layers, *map(range, shape[1:])), chunk)

    def _read(self, name: str, region: chunks.Region, chunk: chunks.Shape) -> np.ndarray:
        """A chunk may have a shard of every layer, so a large region is put together in a temporary file."""
        shape, dtype = tuple(map(len, region)), jnp.dtype(self._checkpoint.manifest().arrays[name].dtype)
        if dtype.itemsize * math.prod(shape) <= _LARGEST_IN_MEMORY:
            values = np.empty(shape, dtype)
        else:
            with tempfile.TemporaryFile() as file:
                values = np.memmap(file, dtype, "w+", 0, shape)
        in_parallel(
            lambda part: chunks.read_chunk(self._checkpoint, *part, {region: values}),
            chunks.overlapping(name, region, chunk),
            streaming.threads_for(dtype.itemsize * math.prod(chunk)),
        )
        return values
