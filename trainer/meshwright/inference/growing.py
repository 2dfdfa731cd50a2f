"""Tables with more rows than their file has. The new rows start as the mean of the old ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.families import Parameter


def has_grown(parameter: Parameter, rows: int) -> bool:
    """Whether it is a table that has more than the `rows` that were stored."""
    return not parameter.layers and parameter.inputs.get("vocab", 0) > rows


def zero_padded(values: np.ndarray, index: tuple[slice, ...], shape: tuple[int, ...]) -> np.ndarray:
    """The slice `index` of an array of `shape`, from the `values` that a file with fewer rows has of it."""
    missing = len(range(shape[0])[index[0]]) - len(values)
    return (
        np.concatenate([values, np.zeros((missing, *values.shape[1:]), values.dtype)]) if missing else values
    )


def grown(load: Callable[[], jax.Array], parameter: Parameter, rows: int) -> Callable[[], jax.Array]:
    """`load` gives a table with zeros after its first `rows`. They are filled on the devices, in place."""
    if not has_grown(parameter, rows):
        return load

    def fill(table: jax.Array) -> jax.Array:
        mean = table.sum(axis=0, keepdims=True, dtype=jnp.float32) / rows
        return jnp.where(jnp.arange(len(table))[:, None] < rows, table, mean.astype(table.dtype))

    def load_and_fill() -> jax.Array:
        table = load()
        return jax.jit(fill, out_shardings=table.sharding, donate_argnums=0)(table)

    return load_and_fill
