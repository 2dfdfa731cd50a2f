"""Converts the arrays that Orbax cannot store directly: typed random keys and empty arrays."""

import jax

from meshwright.sharding.trees import is_key
from meshwright.storage import ArrayRecord

_KEY = "key:"


def dtype_name(array: jax.Array | jax.ShapeDtypeStruct) -> str:
    """Like `float32`, or `key:threefry2x32` for a typed random key."""
    if not is_key(array):
        return array.dtype.name
    names = []
    jax.eval_shape(lambda key: names.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), array.dtype))
    return f"{_KEY}{names[0]}"


def to_stored(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A random key is stored as its raw data. An empty array is left out, and only the manifest lists it."""
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in arrays.items() if x.size}


def from_stored(array: jax.Array, record: ArrayRecord) -> jax.Array:
    is_plain = not record.dtype.startswith(_KEY)
    return array if is_plain else jax.random.wrap_key_data(array, impl=record.dtype.removeprefix(_KEY))


def abstract(record: ArrayRecord) -> jax.ShapeDtypeStruct:
    name = record.dtype.removeprefix(_KEY)
    dtype = name if name == record.dtype else jax.eval_shape(lambda: jax.random.key(0, impl=name)).dtype
    return jax.ShapeDtypeStruct(tuple(record.shape), dtype)


def abstract_stored(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if not is_key(like):
        return like
    words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(like.shape, like.dtype))
    return jax.ShapeDtypeStruct(words.shape, words.dtype, sharding=like.sharding)
