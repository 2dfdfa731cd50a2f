"""Restores a checkpoint's parameters outside a job."""

import os
import warnings
from typing import Any, Literal

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh, NamedSharding

from meshwright.checkpoint import conversion
from meshwright.checkpoint.names import array_name, array_path
from meshwright.checkpoint.restoring import restore_arrays, restore_weights
from meshwright.sharding import Rules
from meshwright.sharding.choose_layout import Chooser
from meshwright.sharding.mesh import as_auto, make_mesh
from meshwright.sharding.placement import retype
from meshwright.sharding.trees import Skeleton, is_key
from meshwright.spec.urls import check_location
from meshwright.storage import Checkpoint, DamageError, LocalPath, locate, start_at


def restore(
    path: str | os.PathLike[str],
    mesh: Mesh | None = None,
    *,
    like: Any = None,
    rules: Rules = None,
    step: int | Literal["best"] | None = None,
    ema: bool = True,
) -> Any:
    """The model in a checkpoint, or in the newest good one of a job's directory, with its values checked.

    `path` may be a `gs://` or `s3://` URL. A damaged checkpoint in a directory is passed over with a warning.
    The result is nested dictionaries, or has the structure of `like`, a model whose arrays may be abstract.
    It is sharded over `mesh` as `shardings_for` says. Without a mesh, it is on the first device.
    `step` chooses among a directory's checkpoints, where `"best"` has the lowest evaluation loss.
    A job with `training.ema_decay` gives its averaged weights, unless `ema` is false.

    >>> model = restore("runs/denoiser", like=nnx.eval_shape(lambda: Denoiser(nnx.Rngs(0))))
    """
    check_location("path", str(path))
    place = locate(path)
    start = start_at(place.expanduser().absolute() if isinstance(place, LocalPath) else place, step)
    if start is None:
        raise FileNotFoundError(f"{place} is no checkpoint, and holds none.")
    while True:
        for warning in start.warnings:
            warnings.warn(warning, stacklevel=2)
        try:
            return _restore(start.checkpoint, mesh, like, rules, ema)
        except DamageError as damage:
            start = start.before(damage)


def _restore(checkpoint: Checkpoint, mesh: Mesh | None, like: Any, rules: Rules, ema: bool) -> Any:
    records = {n: r for n, r in checkpoint.manifest().arrays.items() if array_path(n)[0] == "parameters"}
    skeleton = Skeleton(
        _nest({n: conversion.abstract(r) for n, r in records.items()}) if like is None else like
    )
    is_local = mesh is None
    mesh = mesh or make_mesh(devices=jax.local_devices()[:1])
    specs, auto = Chooser(mesh, rules).choose(skeleton.leaves), as_auto(mesh)
    wanted = {
        array_name("parameters", *leaf.path): jax.ShapeDtypeStruct(
            leaf.value.shape, jax.typeof(leaf.value).dtype, sharding=NamedSharding(auto, spec)
        )
        for leaf, spec in zip(skeleton.leaves, specs, strict=True)
    }
    with jax.set_mesh(None):
        arrays = (
            restore_weights(checkpoint, wanted) if ema else restore_arrays(checkpoint, wanted, "parameters")
        )
        if is_local:  # Uncommitted arrays can be combined with arrays on any other device.
            return skeleton.fill([_uncommitted(arrays[name]) for name in wanted])
    return skeleton.fill([retype(arrays[name], mesh) for name in wanted])


def _uncommitted(array: jax.Array) -> jax.Array:
    if is_key(array):
        return jax.random.wrap_key_data(
            _uncommitted(jax.random.key_data(array)), impl=jax.random.key_impl(array)
        )
    copy = np.array(array)
    array.delete()
    return jax.numpy.asarray(copy)


def _nest(arrays: dict[str, Any]) -> Any:
    """Nests the arrays by their dotted names. Numeric keys become integers, so that `layers[0]` works."""
    root = unflatten_dict({tuple(array_path(name)): array for name, array in arrays.items()})

    def number(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        is_numbered = all(key.isdecimal() and str(int(key)) == key for key in node)
        return {int(key) if is_numbered else key: number(child) for key, child in node.items()}

    return number(root["parameters"])
