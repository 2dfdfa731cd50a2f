"""Streams shards between the devices and a bucket, chunk by chunk, without using a disk."""

import collections
import functools
import math
import os
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from meshwright.checkpoint import chunks
from meshwright.checkpoint.chunks import Region, Shape
from meshwright.storage import Checkpoint
from meshwright.storage.checkpoint import Files
from meshwright.storage.threads import in_parallel

# One connection to a bucket carries less than 100 MB/s.
_THREADS = min(4 * (os.cpu_count() or 1), 32)
_MOVING_BYTES = _THREADS * chunks.CHUNK_BYTES
BUFFER_BYTES = 3 * _MOVING_BYTES
"""The peak host memory for chunks in flight. Each is held raw, compressed, and in the bucket's client."""


class _Array(NamedTuple):
    name: str
    shape: Shape
    item_bytes: int
    sharding: jax.sharding.Sharding


class _Download(NamedTuple):
    name: str
    shards: dict[Region, np.ndarray]
    reads: list[Future[None]]

    @property
    def bytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards.values())


def chunk_of(array: jax.Array) -> Shape:
    return chunks.small_chunk(array.sharding.shard_shape(array.shape), array.dtype.itemsize)


def begin_upload(checkpoint: Checkpoint, arrays: dict[str, jax.Array]) -> Callable[[], Files]:
    """Returns once this host's shards are copied off the devices. Call the result to upload them."""
    own = _own_devices(tuple(_Array(n, x.shape, x.dtype.itemsize, x.sharding) for n, x in arrays.items()))
    copies = [
        (name, shard.index, _begin_copy(shard.data))
        for name, array in arrays.items()
        for shard in array.addressable_shards
        if (name, shard.device) in own
    ]
    pieces: dict[str, np.ndarray] = {}
    for name, index, copy in copies:
        values, region = np.asarray(copy), chunks.region_of(index, arrays[name].shape)
        for file, box in chunks.overlapping(name, region, chunk_of(arrays[name])):
            pieces[file] = values[chunks.within(box, region)]

    def upload(file: str) -> tuple[str, tuple[int, int]]:
        content = chunks.encode(pieces.pop(file))  # A shard's copy is freed with its last chunk.
        (checkpoint.path / file).write_bytes(content)
        return file, (len(content), zlib.crc32(content))

    def finish() -> Files:
        largest = max((piece.nbytes for piece in pieces.values()), default=1)
        return dict(in_parallel(upload, list(pieces), threads_for(largest)))

    return finish


def download(
    checkpoint: Checkpoint, like: dict[str, jax.ShapeDtypeStruct], grids: dict[str, Shape]
) -> dict[str, jax.Array]:
    """Reads each chunk of this host's shards once. A complete array moves from host memory to the devices."""
    largest = max((math.prod(grids[name]) * x.dtype.itemsize for name, x in like.items()), default=1)
    pool = ThreadPoolExecutor(threads_for(largest), thread_name_prefix="restore")
    arriving: collections.deque[_Download] = collections.deque()
    arrays = {}

    def place_oldest() -> None:
        name, shards, reads = arriving.popleft()
        for read in reads:
            read.result()
        arrays[name] = _placed(like[name], shards)

    def begin(name: str) -> _Download:
        regions = dict.fromkeys(own_regions(like[name]).values())
        shards = {region: np.empty([len(span) for span in region], like[name].dtype) for region in regions}
        targets: dict[tuple[str, Region], dict[Region, np.ndarray]] = collections.defaultdict(dict)
        for region, shard in shards.items():
            for chunk in chunks.overlapping(name, region, grids[name]):
                targets[chunk][region] = shard
        read = functools.partial(chunks.read_chunk, checkpoint)
        return _Download(name, shards, [pool.submit(read, *chunk, parts) for chunk, parts in targets.items()])

    try:
        for name in like:
            arriving.append(begin(name))
            # Keep enough later reads queued that the threads stay busy while the oldest array is placed.
            while sum(array.bytes for array in arriving) - arriving[0].bytes >= _MOVING_BYTES:
                place_oldest()
        while arriving:
            place_oldest()
    finally:
        pool.shutdown(cancel_futures=True)
    return arrays


def threads_for(chunk_bytes: int) -> int:
    """Large chunks get fewer threads. In a checkpoint saved to a folder, each chunk is a whole shard."""
    return min(max(_MOVING_BYTES // chunk_bytes, 1), _THREADS)


@functools.lru_cache(1)
def _own_devices(forms: tuple[_Array, ...]) -> frozenset[tuple[str, jax.Device]]:
    """The shards that this host writes. Largest first, each goes to the least loaded host that holds it."""
    loads: collections.Counter[int] = collections.Counter()
    sizes = {form: math.prod(form.sharding.shard_shape(form.shape)) * form.item_bytes for form in forms}
    own = set()
    for form in sorted(forms, key=lambda form: (-sizes[form], form.name)):
        holders: dict[Region, list[Any]] = collections.defaultdict(list)
        for device, index in form.sharding.devices_indices_map(form.shape).items():
            holders[chunks.region_of(index, form.shape)].append(device)
        for devices in holders.values():
            writer = min(devices, key=lambda device: (loads[device.process_index], device.id))
            loads[writer.process_index] += sizes[form]
            if writer.process_index == jax.process_index():
                own.add((form.name, writer))
    return frozenset(own)


def _begin_copy(shard: jax.Array) -> jax.Array:
    """A GPU copies several times faster to pinned memory, which Orbax uses there too."""
    if jax.default_backend() == "gpu":
        return jax.device_put(shard, shard.sharding.with_memory_kind("pinned_host"))
    shard.copy_to_host_async()
    return shard


def own_regions(like: jax.ShapeDtypeStruct) -> dict[jax.Device, Region]:
    indices = like.sharding.addressable_devices_indices_map(like.shape)
    return {device: chunks.region_of(index, like.shape) for device, index in indices.items()}


def _placed(like: jax.ShapeDtypeStruct, shards: dict[Region, np.ndarray]) -> jax.Array:
    parts = [jax.device_put(shards[at], device, may_alias=False) for device, at in own_regions(like).items()]
    array = jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts, dtype=like.dtype)
    return array.block_until_ready()
