"""Turns rows into batches on the devices, which Grain prefetches ahead of the step that needs them."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding

from meshwright.data.cached_rows import CachedRows
from meshwright.data.mixture import Mixture
from meshwright.data.rate_limit import RateLimiter
from meshwright.data.read_ahead import ReadAhead
from meshwright.data.rows import Batch, Rows
from meshwright.data.skip_steps import Positions
from meshwright.sharding.placement import on_host
from meshwright.sharding.trees import Leaf, is_array, is_key
from meshwright.spec import InputError

Batches = Generator[Any, None, None]

_PREFETCH = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
"""With one thread, batches are loaded in order."""


def shuffled(count: int, seed: int | str) -> Callable[[int], int]:
    """Maps a position to one of `count` rows. Every epoch has each row once, in a new order."""
    # Grain's shuffle loses a row when the last index is a power of two, so such a count gets a spare row.
    span = count + 1 if (count - 1).bit_count() == 1 else count
    # Grain adds the epoch to the seed, which would give seed 1 the order of seed 0's second epoch.
    order = grain.MapDataset.range(span).shuffle(seed=zlib.crc32(f"order {seed}".encode())).repeat()

    def row_at(position: int) -> int:
        epoch, place = divmod(position, count)
        row = order[epoch * span + place]
        return row if row < count else order[epoch * span + count]

    return row_at


def mixed(mixture: Mixture, seed: int) -> Callable[[int], int]:
    """Like `shuffled`, for a mixture whose sources' rows are concatenated. Each source has its own epochs."""
    orders = [
        shuffled(size, f"{seed}{order}") for size, order in zip(mixture.sizes, mixture.orders, strict=True)
    ]
    starts = [0, *itertools.accumulate(mixture.sizes)]

    def row_at(position: int) -> int:
        source, count = mixture.at(position)
        return starts[source] + orders[source](count)

    return row_at


@dataclass(frozen=True)
class Feed:
    """A source of batches. `read` maps row numbers to a pytree of arrays, and `rows` is None for no end."""

    read: Callable[[np.ndarray], Any]
    rows: int | None
    mixture: Mixture | None = None
    cached: CachedRows | None = None
    """The rows behind `read`, if they are in the data cache. They are then read ahead of their batches."""
    limiter: RateLimiter = field(default_factory=RateLimiter)

    @classmethod
    def of(
        cls, rows: Rows, multiple: int = 1, mixture: Mixture | None = None, limiter: RateLimiter | None = None
    ) -> "Feed":
        """Padding rows make the count a multiple of `multiple`."""
        cached, limiter = rows if isinstance(rows, CachedRows) else None, limiter or RateLimiter()
        if cached:
            cached.hold_index(limiter)
        padding = Batch.padding(rows.length)

        def read(numbers: np.ndarray) -> Batch:
            real = iter(rows.read(numbers[numbers < len(rows)].tolist()))
            return _stacked([next(real) if number < len(rows) else padding for number in numbers])

        return cls(read, len(rows) + -len(rows) % multiple, mixture, cached, limiter)

    def first_row(self) -> Any:
        return jax.tree.map(lambda x: x[0], self._checked([0]))

    def for_training(
        self, seed: int, positions: Positions, count: int, sharding: NamedSharding, end: int | None = None
    ) -> Batches:
        """Yields `count` shuffled batches from `positions`. Rows from position `end` on are padding."""
        row_at, size = shuffled(self.rows, seed) if self.rows else int, positions.batch_size
        row_at = mixed(self.mixture, seed) if self.mixture else row_at
        begins, padding = functools.lru_cache(1)(positions.of_batch), self.rows or 0

        def row_for(index: int) -> int:
            position = begins(index // size) + index % size
            return row_at(position) if end is None or position < end else padding

        return self._batches(row_for, count, size, sharding)

    def in_order(self, first: int, count: int, size: int, sharding: NamedSharding) -> Batches:
        return self._batches(lambda index: first + index, count, size, sharding)

    def _checked(self, rows: list[int]) -> Any:
        def check(path: Any, value: Any) -> np.ndarray:
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            if not is_array(value) or is_key(value) or value.shape[:1] != (len(rows),):
                found = (
                    f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else type(value).__name__
                )
                raise InputError(
                    f"Task.batch: for {len(rows)} rows, {name or 'the batch'} is {found}. Return arrays of "
                    "numbers, with the rows along axis 0."
                )
            return on_host(Leaf((name,), value))

        return jax.tree.map_with_path(check, self.read(np.array(rows, np.int64)))

    def _batches(
        self, row_at: Callable[[int], int], count: int, size: int, sharding: NamedSharding
    ) -> Batches:
        first = Batch.padding(self.cached.length) if self.cached else self.first_row()
        # Ask the sharding which rows this host's devices hold. The host's rank does not determine that.
        shares = {
            device: range(size)[index[0]]
            for device, index in sharding.addressable_devices_indices_map((size,)).items()
            if index is not None
        }

        def place(path: Any, row: np.ndarray, *parts: np.ndarray) -> jax.Array:
            if shapes := [part.shape[1:] for part in parts if part.shape[1:] != row.shape]:
                raise InputError(
                    f"Task.batch: a row of {jax.tree_util.keystr(path, simple=True, separator='/')} is "
                    f"{shapes[0]} here, and {row.shape} in row 0. Pad all rows to one shape."
                )
            on_devices = jax.device_put(list(parts), list(shares))
            return jax.make_array_from_single_device_arrays((size, *parts[0].shape[1:]), sharding, on_devices)

        distinct = list(dict.fromkeys(shares.values()))

        def numbers_of(batch: int) -> list[int]:
            return [row_at(batch * size + index) for share in distinct for index in share]

        def load(number: int) -> Any:
            rows: Iterator[Any] = iter(ahead.take() if ahead else numbers_of(number))
            collate = _stacked if ahead else self._checked
            blocks = {share: collate([next(rows) for _ in share]) for share in distinct}
            return jax.tree.map_with_path(place, first, *(blocks[share] for share in shares.values()))

        dataset = grain.MapDataset.range(count).map(load).to_iter_dataset(_PREFETCH)
        ahead = None if self.cached is None else ReadAhead(self.cached, self.limiter, numbers_of, count)
        try:
            with contextlib.closing(iter(dataset)) as batches:
                yield from batches
        finally:
            if ahead:
                ahead.close()


def _stacked(rows: list[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*rows, strict=True)))
