"""Puts a pretrained model's weights on a mesh, so that the hosts together read each byte once.

A file holds a matrix row after row, and FSDP gives most devices a few columns of every row. No range of
bytes holds just those. So the devices that need the same rows each read a share of them at full width,
and then trade columns over the mesh's links.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from meshwright.events.progress import Stage, mark
from meshwright.families import Parameter
from meshwright.hub.adapter import Adapter
from meshwright.hub.weights import PretrainedWeights
from meshwright.inference.conversion import Loaders, Shapes, converting
from meshwright.inference.growing import grown, zero_padded
from meshwright.sharding.layout import names_in
from meshwright.storage.threads import in_parallel

_ROUND_BYTES = 2**27
"""What a device receives in one trade, unless a single layer is more."""


def pretrained_arrays(weights: PretrainedWeights, like: Shapes) -> Loaders:
    """A loader for each array of `like` that stores one of the weights."""
    architecture, parts = weights.architecture, itertools.count(1)

    def note_progress() -> None:
        mark(Stage.RESTORING, part=next(parts))

    is_alone = all(array.sharding.is_fully_addressable for array in like.values())
    if is_alone:
        weights.download_if_small(note_progress)
    # Several hosts must decide alike, whatever each has in its cache.
    trades = not is_alone or not weights.is_on_disk

    def place(name: str, array: jax.ShapeDtypeStruct, layer: int | None = None) -> jax.Array:
        """With a `layer`, `array` is a stack of that one alone."""

        def read(index: tuple[slice, ...]) -> np.ndarray:
            if layer is not None:
                return weights.read(name, (slice(layer, layer + 1), *index[1:]), array.dtype)
            return zero_padded(weights.read(name, index, array.dtype), index, array.shape)

        if trades and (outer := weights.outer_dimension(name)) is not None:
            stacking = weights.is_stacked(name), weights.stacks(name)
            if (trade := _Trade(array.shape, array.dtype, array.sharding, outer, *stacking)).readers > 1:
                return _traded(trade, read, note_progress)
        return _sliced(array, read, note_progress)

    def layers(matrix: Parameter, one: jax.ShapeDtypeStruct) -> Iterator[jax.Array]:
        return (place(matrix.name, one, number) for number in range(len(matrix.layers or ())))

    loaders = Loaders()
    for each in architecture.parameters():
        if (name := f"parameters.{each.name}") in like:
            loaders[name] = grown(functools.partial(place, each.name, like[name]), each, weights.rows)
        else:
            loaders |= converting(architecture, each, like, functools.partial(layers, each))
    return loaders


def adapter_arrays(adapter: Adapter, like: Shapes) -> Loaders:
    """A loader for each array of `like` that the adapter has. Each host reads its own slices."""

    def place(name: str, array: jax.ShapeDtypeStruct) -> jax.Array:
        return _sliced(
            array, lambda index: zero_padded(adapter.read(name, index), index, array.shape), lambda: None
        )

    loaders = Loaders()
    for each in adapter.parameters():
        name = f"parameters.{each.name}"
        loaders[name] = grown(functools.partial(place, each.name, like[name]), each, adapter.rows)
    return loaders


_Read = Callable[[tuple[slice, ...]], np.ndarray]


def _sliced(array: jax.ShapeDtypeStruct, read: _Read, note_progress: Callable[[], None]) -> jax.Array:
    """Each device's own slice is read, once for all its replicas on this host."""
    devices: dict[str, tuple[Any, list[Any]]] = {}
    for device, index in array.sharding.addressable_devices_indices_map(array.shape).items():
        devices.setdefault(repr(index), (index, []))[1].append(device)
    shards = []
    for index, replicas in devices.values():
        note_progress()
        values = read(index)
        shards += [jax.device_put(values, device, may_alias=False) for device in replicas]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


@dataclass(frozen=True)
class _Trade:
    """How one weight is shared out. A row is one index of its `outer` dimension, in one matrix."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: NamedSharding
    outer: int
    """The dimension whose slices are contiguous in the file."""
    is_stacked: bool
    stacks: int
    """How many dimensions after the layers' have a matrix at each index, as the experts' has."""

    def axes_of(self, dimension: int) -> tuple[str, ...]:
        return names_in(self.sharding.spec[dimension]) if dimension < len(self.sharding.spec) else ()

    @property
    def row_dimensions(self) -> list[int]:
        """Those that say which of a layer's rows one is."""
        return [*range(self.is_stacked, self.is_stacked + self.stacks), self.outer]

    @property
    def row_shape(self) -> list[int]:
        """A device's part of each of the `row_dimensions`."""
        return [self.sharding.shard_shape(self.shape)[each] for each in self.row_dimensions]

    @property
    def row_shards(self) -> list[int]:
        """How many such parts each has."""
        return [self.shape[x] // size for x, size in zip(self.row_dimensions, self.row_shape, strict=True)]

    @property
    def inner(self) -> list[int]:
        """The dimensions of a row."""
        return [each for each in range(self.is_stacked, len(self.shape)) if each not in self.row_dimensions]

    @property
    def replica_axes(self) -> tuple[str, ...]:
        used = {axis for dimension in range(len(self.shape)) for axis in self.axes_of(dimension)}
        return tuple(axis for axis in self.sharding.mesh.axis_names if axis not in used)

    @property
    def rows(self) -> int:
        """That a device ends up with, in each layer."""
        return math.prod(self.row_shape)

    @property
    def readers(self) -> int:
        """How many devices need the same rows."""
        return self.sharding.mesh.size // math.prod(self.row_shards)

    @property
    def layers(self) -> int:
        """In one round. It divides their number, so that one program serves every round."""
        if not self.is_stacked:
            return 1
        layer_bytes = self.dtype.itemsize * math.prod(self.sharding.shard_shape(self.shape)[1:])
        most = max(1, _ROUND_BYTES // layer_bytes)
        return max(count for count in range(1, min(most, self.shape[0]) + 1) if self.shape[0] % count == 0)

    @property
    def share(self) -> int:
        """The rows that a device reads in a round. The last readers' are padded."""
        return math.ceil(self.layers * self.rows / self.readers)

    @property
    def reading_spec(self) -> PartitionSpec:
        """Orders the shares as the collectives of `_program` join them."""
        traded = (axis for dimension in self.inner for axis in self.axes_of(dimension))
        kept = (axis for dimension in self.row_dimensions for axis in self.axes_of(dimension))
        return PartitionSpec((*kept, *self.replica_axes, *traded))


def _traded(trade: _Trade, read: _Read, note_progress: Callable[[], None]) -> jax.Array:
    mesh, (empty, fill) = trade.sharding.mesh, _program(trade)
    shape = (mesh.size * trade.share, *(trade.shape[dimension] for dimension in trade.inner))
    sharding = NamedSharding(mesh, trade.reading_spec)
    indices: Mapping[jax.Device, Any] = sharding.addressable_devices_indices_map(shape)
    numbers = [(index[0].start or 0) // trade.share for index in indices.values()]
    result = empty()
    for first in range(0, trade.shape[0] if trade.is_stacked else 1, trade.layers):
        note_progress()
        shares = in_parallel(functools.partial(_read_share, trade, read, first), numbers)
        rows = jax.make_array_from_single_device_arrays(shape, sharding, jax.device_put(shares, [*indices]))
        # Waiting keeps a fast host from queueing rounds, and their memory, behind a slow one.
        result = fill(result, rows, np.int32(first)).block_until_ready()
    return result


def _read_share(trade: _Trade, read: _Read, first_layer: int, number: int) -> np.ndarray:
    """The rows, at full width, of the device that is `number` in the order of `reading_spec`."""
    shard, reader = divmod(number, trade.readers)
    start, stop = reader * trade.share, min((reader + 1) * trade.share, trade.layers * trade.rows)
    share = np.zeros((trade.share, *(trade.shape[dimension] for dimension in trade.inner)), trade.dtype)
    *stack_shape, height = trade.row_shape
    *first_matrix, first_row = np.multiply(
        np.unravel_index(shard, trade.row_shards), trade.row_shape
    ).tolist()

    def fill(matrix: int) -> None:
        """`matrix` counts through the round's layers, and within each through the device's experts."""
        before = matrix * height
        low, high = max(start - before, 0), min(stop - before, height)
        layer, *numbers = map(int, np.unravel_index(matrix, (trade.layers, *stack_shape)))
        index = [slice(None)] * len(trade.shape)
        for dimension, first, number in zip(trade.row_dimensions, first_matrix, numbers, strict=False):
            index[dimension] = slice(first + number, first + number + 1)
        index[trade.outer] = slice(first_row + low, first_row + high)
        if trade.is_stacked:
            index[0] = slice(first_layer + layer, first_layer + layer + 1)
        rows = np.moveaxis(read(tuple(index)), trade.outer, 0).reshape(high - low, *share.shape[1:])
        share[before + low - start : before + high - start] = rows

    if start < stop:
        in_parallel(fill, range(start // height, math.ceil(stop / height)))
    return share


@functools.lru_cache(16)
def _program(trade: _Trade) -> tuple[Callable[..., jax.Array], Callable[..., jax.Array]]:
    """One function makes the weight's array, and the other writes a round's layers into it in place."""

    def fill(result: jax.Array, rows: jax.Array, first_layer: jax.Array) -> jax.Array:
        for position, dimension in reversed(list(enumerate(trade.inner, 1))):
            if axes := trade.axes_of(dimension):
                rows = jax.lax.all_to_all(rows, axes, position, 0, tiled=True)
        if trade.replica_axes:
            rows = jax.lax.all_gather(rows, trade.replica_axes, tiled=True)
        rows = rows[: trade.layers * trade.rows].reshape(trade.layers, *trade.row_shape, *rows.shape[1:])
        if not trade.is_stacked:
            return jnp.moveaxis(rows[0], trade.stacks, trade.outer)
        layers = jnp.moveaxis(rows, 1 + trade.stacks, trade.outer)
        return jax.lax.dynamic_update_slice_in_dim(result, layers, first_layer, 0)

    spec = trade.sharding.spec
    on_each_device = jax.shard_map(
        fill,
        mesh=trade.sharding.mesh,
        in_specs=(spec, trade.reading_spec, PartitionSpec()),
        out_specs=spec,
        check_vma=False,
    )
    return (
        jax.jit(lambda: jnp.zeros(trade.shape, trade.dtype), out_shardings=trade.sharding),
        jax.jit(on_each_device, out_shardings=trade.sharding, donate_argnums=0, keep_unused=True),
    )
