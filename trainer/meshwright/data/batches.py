"""From rows to batches on the devices, through Grain, ahead of the step that needs them."""

import contextlib
import zlib
from collections.abc import Callable, Generator

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding

from meshwright.data.rows import Batch, Rows

_PREFETCH = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)


def shuffled(count: int, seed: int) -> Callable[[int], int]:
    """Which of `count` rows comes at each position. Every epoch has each row once, in a new order."""
    # Grain's shuffle loses a row when the last index is a power of two, so such a count gets a spare row.
    span = count + 1 if (count - 1).bit_count() == 1 else count
    # Grain adds the epoch to the seed, which would give seed 1 the order of seed 0's second epoch.
    order = grain.MapDataset.range(span).shuffle(seed=zlib.crc32(f"order {seed}".encode())).repeat()

    def row_at(position: int) -> int:
        epoch, place = divmod(position, count)
        row = order[epoch * span + place]
        return row if row < count else order[epoch * span + count]

    return row_at


def training_batches(
    rows: Rows, seed: int, position: int, count: int, size: int, sharding: NamedSharding
) -> Generator[Batch, None, None]:
    """`count` batches of `size` rows, going on from the `position`-th row of the shuffled order."""
    row_at = shuffled(len(rows), seed)
    return _batches(lambda index: rows[row_at(position + index)], count, size, sharding)


def held_out_batches(rows: Rows, size: int, sharding: NamedSharding) -> Generator[Batch, None, None]:
    """Every row once. The last batch is filled with padding."""
    padding = Batch.padding(len(rows[0].tokens))
    return _batches(lambda i: rows[i] if i < len(rows) else padding, -(-len(rows) // size), size, sharding)


def _batches(
    row: Callable[[int], Batch], count: int, size: int, sharding: NamedSharding
) -> Generator[Batch, None, None]:
    # The sharding says which rows this host's devices hold. Its rank does not.
    shares = {
        device: range(size)[index[0]]
        for device, index in sharding.addressable_devices_indices_map((size, 1)).items()
        if index is not None
    }

    def load(number: int) -> Batch:
        blocks = {
            share: jax.tree.map(lambda *fields: np.stack(fields), *(row(number * size + i) for i in share))
            for share in set(shares.values())
        }

        def place(*parts: np.ndarray) -> jax.Array:
            on_devices = jax.device_put(list(parts), list(shares))
            return jax.make_array_from_single_device_arrays((size, *parts[0].shape[1:]), sharding, on_devices)

        return jax.tree.map(place, *(blocks[share] for share in shares.values()))

    dataset = grain.MapDataset.range(count).map(load).to_iter_dataset(_PREFETCH)
    with contextlib.closing(iter(dataset)) as batches:
        yield from batches
