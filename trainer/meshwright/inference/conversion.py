"""Brings weights into the form in which a job stores them, one layer at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.events.progress import Stage, mark
from meshwright.families import Architecture, Parameter
from meshwright.families.storage import CODES
from meshwright.inference.checkpoint_weights import CheckpointWeights
from meshwright.inference.growing import grown, has_grown, zero_padded
from meshwright.layers.initializers import as_stored
from meshwright.sharding import Layout
from meshwright.storage import Checkpoint

Shapes = Mapping[str, jax.ShapeDtypeStruct]
Loaders = dict[str, Callable[[], jax.Array]]
"""For each array of a state, a function that puts it on the devices. All hosts call them in one order."""

Layers = Callable[[jax.ShapeDtypeStruct], Iterator[jax.Array]]
"""From the shape and sharding of a stack of one layer to each layer. A weight with no layers comes whole."""


def converting(architecture: Architecture, parameter: Parameter, like: Shapes, layers: Layers) -> Loaders:
    """The loaders of the arrays that store `parameter`. No more than one layer is ever in a wider type."""
    stored = architecture.stored(parameter)
    wanted = {f"parameters.{each.name}": like[f"parameters.{each.name}"] for each in stored}
    shardings = tuple(each.sharding for each in wanted.values())

    def write(stacks: tuple[jax.Array, ...], values: jax.Array, number: jax.Array) -> tuple[jax.Array, ...]:
        pairs = zip(stacks, as_stored(parameter, stored, values), strict=True)
        return tuple(jax.lax.dynamic_update_slice_in_dim(stack, new, number, 0) for stack, new in pairs)

    @functools.cache
    def convert() -> dict[str, jax.Array]:
        lead = (1,) if parameter.layers else ()
        shape, axes = (*lead, *parameter.shape), (*(None for _ in lead), *parameter.axes)
        one = jax.ShapeDtypeStruct(
            shape, np.float32, sharding=Layout.of(shardings[0].mesh).sharding(axes, shape)
        )
        stacks = tuple(jnp.zeros(each.shape, each.dtype, device=each.sharding) for each in wanted.values())
        writing = jax.jit(write, out_shardings=shardings, donate_argnums=0)
        for number, values in enumerate(layers(one)):
            # Waiting keeps the wide layers from piling up.
            stacks = jax.block_until_ready(writing(stacks, values, np.int32(number)))
        return dict(zip(wanted, stacks, strict=True))

    return {name: functools.partial(lambda name: convert().pop(name), name) for name in wanted}


def from_checkpoint(
    architecture: Architecture, checkpoint: Checkpoint, like: Shapes
) -> tuple[Loaders, set[str]]:
    """The loaders of the weights that the checkpoint holds in another type or size, and their names there."""
    records, weights = checkpoint.manifest().arrays, CheckpointWeights(checkpoint, architecture)
    loaders, replaced, parts = Loaders(), set[str](), itertools.count(1)

    def layers(name: str, one: jax.ShapeDtypeStruct) -> Iterator[jax.Array]:
        for layer in weights.layers(name):
            mark(Stage.RESTORING, part=next(parts))
            yield jax.make_array_from_callback(one.shape, one.sharding, layer.reshape(one.shape).__getitem__)

    def table(name: str, array: jax.ShapeDtypeStruct) -> jax.Array:
        (values,) = weights.layers(name)

        def read(index: Any) -> np.ndarray:
            return zero_padded(values[index].astype(array.dtype), index, array.shape)

        return jax.make_array_from_callback(array.shape, array.sharding, read)

    for parameter in architecture.parameters():
        name, ours = f"parameters.{parameter.name}", architecture.stored(parameter)[0]
        if name in records and has_grown(parameter, rows := records[name].shape[0]):
            loaders[name] = grown(functools.partial(table, parameter.name, like[name]), parameter, rows)
            replaced.add(name)
        elif name in records and (ours.name.endswith(CODES) or ours.dtype != records[name].dtype):
            loaders |= converting(architecture, parameter, like, functools.partial(layers, parameter.name))
            replaced.add(name)
    return loaders, replaced
