"""Turns rows into batches on the devices, which Grain prefetches ahead of the step that needs them."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding

from meshwright.data.cached_rows import CachedRows
from meshwright.data.mixture import Mixture
from meshwright.data.parallel_rows import ParallelRows
from meshwright.data.rate_limit import RateLimiter
from meshwright.data.read_ahead import ReadAhead
from meshwright.data.row_keys import EVALUATION_SEED, keys_at, takes_keys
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
    """A source of batches. `read` maps row numbers to a pytree of arrays, and `rows` is None for no end.

    If `read` has a second parameter, that gets a random key for each row.
    """

    read: Callable[..., Any]
    rows: int | None
    mixture: Mixture | None = None
    cached: CachedRows | None = None
    """The rows behind `read`, if they are in the data cache. They are then read ahead of their batches."""
    limiter: RateLimiter = field(default_factory=RateLimiter)
    threads: int = 1
    """How many may call `read` at once."""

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
        return jax.tree.map(lambda x: x[0], self._checked([0], keys_at(EVALUATION_SEED, np.zeros(1))))

    def for_training(
        self, seed: int, positions: Positions, count: int, sharding: NamedSharding, end: int | None = None
    ) -> Batches:
        """Yields `count` shuffled batches from `positions`. Rows from position `end` on are padding."""
        row_at = self._order(seed, end)
        return self._batches(positions.of_batch, row_at, seed, count, positions.batch_size, sharding)

    def training_rows(
        self, seed: int, positions: Positions, end: int | None = None
    ) -> Callable[[int], list[int]]:
        """Maps n to the numbers of all rows in the n-th batch of `for_training`. Padding has `self.rows`."""
        row_at, size = self._order(seed, end), positions.batch_size

        def rows_of(batch: int) -> list[int]:
            begin = positions.of_batch(batch)
            return [row_at(position) for position in range(begin, begin + size)]

        return rows_of

    def in_order(self, first: int, count: int, size: int, sharding: NamedSharding) -> Batches:
        return self._batches(lambda batch: first + batch * size, int, EVALUATION_SEED, count, size, sharding)

    def _order(self, seed: int, end: int | None) -> Callable[[int], int]:
        """Maps a position in training to its row."""
        row_at = shuffled(self.rows, seed) if self.rows else int
        row_at = mixed(self.mixture, seed) if self.mixture else row_at
        return lambda position: row_at(position) if end is None or position < end else self.rows or 0

    @functools.cached_property
    def _takes_keys(self) -> bool:
        return takes_keys(self.read)

    def _checked(self, rows: list[int], keys: np.ndarray) -> Any:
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

        numbers = np.array(rows, np.int64)
        return jax.tree.map_with_path(
            check, self.read(numbers, keys) if self._takes_keys else self.read(numbers)
        )

    def _batches(
        self,
        begins: Callable[[int], int],
        row_at: Callable[[int], int],
        seed: int,
        count: int,
        size: int,
        sharding: NamedSharding,
    ) -> Batches:
        """`begins` maps a batch's number to the position of its first row, and `row_at` that to a row."""
        first = Batch.padding(self.cached.length) if self.cached else self.first_row()
        # Ask the sharding which rows this host's devices hold. The host's rank does not determine that.
        shares = {
            device: range(size)[index[0]]
            for device, index in sharding.addressable_devices_indices_map((size,)).items()
            if index is not None
        }

        def place(path: Any, row: np.ndarray, *parts: np.ndarray) -> jax.Array:
            _check_shapes(path, row, parts)
            on_devices = jax.device_put(list(parts), list(shares))
            return jax.make_array_from_single_device_arrays((size, *parts[0].shape[1:]), sharding, on_devices)

        distinct = list(dict.fromkeys(shares.values()))

        def numbers_of(batch: int) -> list[int]:
            begin = begins(batch)
            return [row_at(begin + index) for share in distinct for index in share]

        def read(batch: int, places: range) -> Any:
            positions = begins(batch) + np.array(places)
            return self._checked([row_at(x) for x in positions.tolist()], keys_at(seed, positions))

        def load(number: int) -> Any:
            if isinstance(ahead, ReadAhead):
                rows = iter(ahead.take())
                blocks = {share: _stacked([next(rows) for _ in share]) for share in distinct}
            elif ahead:
                blocks = {
                    x: jax.tree.map_with_path(_joined, first, *pieces) for x, pieces in ahead.take().items()
                }
            else:
                blocks = {share: read(number, share) for share in distinct}
            return jax.tree.map_with_path(place, first, *(blocks[share] for share in shares.values()))

        dataset = grain.MapDataset.range(count).map(load).to_iter_dataset(_PREFETCH)
        ahead: ReadAhead | ParallelRows | None = None
        if self.cached is not None:
            ahead = ReadAhead(self.cached, self.limiter, numbers_of, count)
        elif self.threads > 1:
            ahead = ParallelRows(read, distinct, count, self.threads)
        try:
            with contextlib.closing(iter(dataset)) as batches:
                yield from batches
        finally:
            if ahead:
                ahead.close()


def _check_shapes(path: Any, row: np.ndarray, parts: Sequence[np.ndarray]) -> None:
    if shapes := [part.shape[1:] for part in parts if part.shape[1:] != row.shape]:
        raise InputError(
            f"Task.batch: a row of {jax.tree_util.keystr(path, simple=True, separator='/')} is "
            f"{shapes[0]} here, and {row.shape} in row 0. Pad all rows to one shape."
        )


def _joined(path: Any, row: np.ndarray, *pieces: np.ndarray) -> np.ndarray:
    _check_shapes(path, row, pieces)
    return np.concatenate(pieces)


def _stacked(rows: list[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*rows, strict=True)))
