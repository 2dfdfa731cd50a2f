"""Detects replicas of an array that have diverged, and makes them equal again.

Orbax reads each shard from any replica, so a save of diverged replicas would match no checksum.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from meshwright.checkpoint.checksum import Checksums, checksums
from meshwright.sharding.layout import names_in


def checksums_and_strays(
    arrays: dict[str, jax.Array], sum_up: Checksums = checksums
) -> tuple[dict[str, int], list[str]]:
    """Each array's checksum, and the names of the arrays whose replicas differ, the same on every host."""
    sums = sum_up(arrays)
    mesh = next(iter(arrays.values())).sharding.mesh  # type: ignore[attr-defined]
    # Each device holds the checksum of its own replica.
    differs = jax.device_get(_differs(mesh, list(sums.values()))) if mesh.size > 1 else np.zeros(len(sums))
    values = {name: int(value) for name, value in jax.device_get(sums).items()}
    return values, [name for name, flag in zip(sums, differs, strict=True) if flag]


def first_copy(array: jax.Array) -> jax.Array:
    """Broadcasts the array's first replica to all the others."""
    return _first_copy(array.sharding.mesh, array.sharding.spec, array)  # type: ignore[attr-defined]


@functools.partial(jax.jit, static_argnums=0)
def _differs(mesh: Mesh, sums: list[jax.Array]) -> jax.Array:
    def compare(own: jax.Array) -> jax.Array:
        return jax.lax.pmax(own, mesh.axis_names) != jax.lax.pmin(own, mesh.axis_names)

    whole = PartitionSpec()
    differs = jax.shard_map(compare, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return differs(jnp.stack(sums))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _first_copy(mesh: Mesh, spec: PartitionSpec, array: jax.Array) -> jax.Array:
    copies = tuple(name for name in mesh.axis_names if all(name not in names_in(part) for part in spec))

    def choose(own: jax.Array) -> jax.Array:
        return jax.lax.psum(jnp.where(jax.lax.axis_index(copies) == 0, own, 0), copies).astype(own.dtype)

    return jax.shard_map(choose, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(array)
