"""An array's chunks as Orbax stores them: a Zarr 2 grid, with one Zstandard file for each chunk."""

import itertools
import json
import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from meshwright.schema.divisors import divisors
from meshwright.storage import Checkpoint
from meshwright.storage.checkpoint import ARRAYS

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Shape = tuple[int, ...]
Region = tuple[range, ...]
"""A box in an array, such as a shard or a chunk."""

CHUNK_BYTES = 2**25
# A dimension is cut into at most this many times the parts needed. A prime size would give tiny chunks.
_MOST_EXCESS = 4


def small_chunk(shard: Shape, item_bytes: int) -> Shape:
    """A chunk shape that tiles the shard. It has at most `CHUNK_BYTES`, if the dimensions divide well."""
    chunk = list(shard)
    for axis, side in enumerate(shard):
        needed = math.ceil(math.prod(chunk) * item_bytes / CHUNK_BYTES)
        counts = [count for count in divisors(side) if count <= _MOST_EXCESS * needed]
        chunk[axis] //= next((count for count in counts if count >= needed), counts[-1])
    return tuple(chunk)


def region_of(index: Sequence[slice], shape: Shape) -> Region:
    return tuple(range(side)[part] for part, side in zip(index, shape, strict=True))


def within(part: Region, whole: Region) -> tuple[slice, ...]:
    """Slices that select the overlap of `part` and `whole`, from an array that holds the region `whole`."""
    return tuple(
        slice(max(inner.start, outer.start) - outer.start, min(inner.stop, outer.stop) - outer.start)
        for inner, outer in zip(part, whole, strict=True)
    )


def overlapping(name: str, region: Region, chunk: Shape) -> Iterator[tuple[str, Region]]:
    """The file and the region of each chunk that has a part of `region`."""
    spans = [range(span[0] // side, span[-1] // side + 1) for span, side in zip(region, chunk, strict=True)]
    for numbers in itertools.product(*spans):
        box = tuple(range(n * side, (n + 1) * side) for n, side in zip(numbers, chunk, strict=True))
        yield f"{ARRAYS}/{name}/{'.'.join(map(str, numbers)) or 0}", box


def metadata_file(name: str) -> str:
    return f"{ARRAYS}/{name}/.zarray"


def stored_chunk(checkpoint: Checkpoint, name: str) -> Shape:
    return tuple(json.loads(checkpoint.read(metadata_file(name)))["chunks"])


def encode(values: np.ndarray) -> bytes:
    return zstd.compress(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data, level=1)


def read_chunk(checkpoint: Checkpoint, file: str, box: Region, targets: dict[Region, np.ndarray]) -> None:
    """Verifies and decodes the chunk for the region `box`, and copies its values into the `targets`."""
    content = zstd.decompress(checkpoint.read(file))
    for region, target in targets.items():
        values = np.frombuffer(content, target.dtype).reshape([len(span) for span in box])
        target[within(box, region)] = values[within(region, box)]
