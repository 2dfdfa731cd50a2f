"""Putting arrays on a mesh."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshwright.sharding.choose_layout import Chooser, Rules
from meshwright.sharding.layout import Layout
from meshwright.sharding.trees import Leaf, Skeleton, is_key, is_tracing


def shard_batch(tree: Any, mesh: Mesh, per_host: bool = False) -> Any:
    """Splits every array along axis 0, over the mesh axes that split the batch, or else the first.

    Scalars are replicated. Each host gives the whole batch, or with `per_host` only its own part.

    >>> shard_batch({"images": np.zeros((16, 8, 8)), "step": np.int32(0)}, mesh)["images"].sharding.spec
    P(('data', 'fsdp'))
    """
    layout = Chooser(mesh).layout
    rows = NamedSharding(mesh, PartitionSpec(layout.mesh_axes("batch") or None))
    shards = layout.shards("batch")
    if per_host:
        shards = len({str(index) for index in rows.addressable_devices_indices_map((shards,)).values()})

    def split(leaf: Leaf) -> jax.Array:
        if not leaf.value.shape:
            return place(leaf, layout.sharding())
        if (size := leaf.value.shape[0]) % shards:
            raise ValueError(
                f"{leaf.label}, of shape {leaf.value.shape}: {size} rows cannot be split over {shards} "
                f"devices. Use a multiple of {shards}, such as {size + -size % shards}."
            )
        return place(leaf, rows, is_local_part=per_host and not rows.is_fully_addressable)

    skeleton = Skeleton(tree)
    return skeleton.fill([split(leaf) for leaf in skeleton.leaves])


def reshard(tree: Any, mesh: Mesh, rules: Rules = None) -> Any:
    """Moves each array, from the host or from another mesh, to where `shardings_for` puts it."""
    skeleton = Skeleton(tree)
    specs = Chooser(mesh, rules).choose(skeleton.leaves)
    placed = [
        place(leaf, NamedSharding(mesh, spec)) for leaf, spec in zip(skeleton.leaves, specs, strict=True)
    ]
    return skeleton.fill(placed)


def place(leaf: Leaf, sharding: NamedSharding, is_local_part: bool = False) -> jax.Array:
    """Each device gets only its own shard. A host's array must be the same on every host, or its own part."""
    if isinstance(leaf.value, jax.core.Tracer):
        return Layout.of(sharding.mesh).pin(leaf.value, sharding.spec)
    # An array may come from another mesh than the context's, where JAX would refuse to touch it.
    with contextlib.nullcontext() if is_tracing() else jax.set_mesh(None):
        if not is_key(leaf.value):
            return _place(leaf, sharding, is_local_part)
        words = _place(Leaf(leaf.path, jax.random.key_data(leaf.value)), sharding, is_local_part)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf.value))


def retype(array: jax.Array, mesh: Mesh) -> jax.Array:
    """The same shards, on a mesh that differs from the array's only in its axis types."""
    return place(Leaf((), array), NamedSharding(mesh, getattr(array.sharding, "spec", PartitionSpec())))


def _place(leaf: Leaf, sharding: NamedSharding, is_local_part: bool) -> jax.Array:
    value = leaf.value
    if isinstance(value, jax.Array) and (sharding.is_fully_addressable or not value.is_fully_addressable):
        return jax.device_put(value, sharding)
    # From here, `device_put` would send the whole array to every host to see that they agree.
    whole = on_host(leaf)
    if is_local_part:
        return jax.make_array_from_process_local_data(sharding, whole)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index], whole.dtype)


def on_host(leaf: Leaf) -> np.ndarray:
    """The leaf as a NumPy array, with the dtype that JAX would give it."""
    value = np.asarray(leaf.value)
    narrowed = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
    if value.dtype.kind in "iu" and narrowed is not value and (narrowed != value).any():
        raise ValueError(f"{leaf.label} has integers that do not fit {narrowed.dtype}. Set JAX_ENABLE_X64=1.")
    return narrowed
