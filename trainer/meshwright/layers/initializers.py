"""Starting values. Each depends on the seed and the weight's name alone, and not on the order of creation."""

import zlib

import jax
import jax.numpy as jnp

from meshwright.families import Architecture, Parameter
from meshwright.families.architecture import STANDARD_DEVIATION
from meshwright.families.storage import block_size
from meshwright.ops.quantized import quantize
from meshwright.sharding import Weight


def initial_weights(architecture: Architecture, seed: jax.Array) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for parameter in (*architecture.parameters(), *architecture.lora_parameters()):
        weights |= initial_arrays(parameter, architecture.stored(parameter), seed)
    return weights


def initial_arrays(parameter: Parameter, stored: tuple[Parameter, ...], seed: jax.Array) -> dict[str, Weight]:
    return {
        each.name: Weight(
            array,
            axes=each.axes,
            has_only_its_axes=True,
            stacks=len(each.stacks),
            inputs=len(each.inputs),
            is_projection=each.is_projection,
            is_output=each.is_output,
        )
        for each, array in zip(stored, as_stored(parameter, stored, _draw(parameter, seed)), strict=True)
    }


def as_stored(
    parameter: Parameter, stored: tuple[Parameter, ...], values: jax.Array
) -> tuple[jax.Array, ...]:
    """An array for each of `stored`, from the parameter's values in any number of its layers."""
    if len(stored) == 1:
        return (values.astype(stored[0].dtype),)
    return quantize(values, stored[0].dtype, values.ndim - len(parameter.outputs) - 1, block_size(parameter))


def _draw(parameter: Parameter, seed: jax.Array) -> jax.Array:
    shape = (len(parameter.layers), *parameter.shape) if parameter.layers else parameter.shape
    if parameter.fill is not None:
        return jnp.full(shape, parameter.fill, jnp.float32)
    # Any two Threefry keys give independent streams, so there is no need for `fold_in`.
    words = jnp.stack([jnp.uint32(seed), jnp.uint32(zlib.crc32(parameter.name.encode()))])
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    return jax.random.normal(key, shape, jnp.float32) * (STANDARD_DEVIATION * parameter.scale)
