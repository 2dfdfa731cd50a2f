"""Restores onto any mesh. Each host reads only its own shards, and every value is checked."""

import functools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.checkpoint import chunks, conversion, shards, streaming
from meshwright.checkpoint.checksum import Checksums, checksums
from meshwright.checkpoint.host_agreement import on_every_host
from meshwright.checkpoint.names import evaluated_name
from meshwright.storage import ArrayRecord, Checkpoint, CheckpointError, LocalPath, StorageError, reaching
from meshwright.storage.checkpoint import ARRAYS, CHUNK
from meshwright.storage.threads import in_parallel

Shapes = dict[str, jax.ShapeDtypeStruct]

_MOST_DIFFERENCES = 3


def restore_arrays(
    checkpoint: Checkpoint,
    like: Shapes,
    prefix: str = "",
    sum_up: Checksums = checksums,
    left_out: Collection[str] = (),
) -> dict[str, jax.Array]:
    """Restores the arrays whose names begin with `prefix`, less those `left_out`, as `like` describes them.

    Every host that holds a shard must call this, and all raise the same error: `DamageError` if the values
    differ from those that were saved, and `StorageError` if they could not be read.
    """
    is_shared = any(not array.sharding.is_fully_addressable for array in like.values())
    together: Callable[[Callable[[], Any]], Any] = on_every_host if is_shared else lambda work: work()
    arrays, unchecked = together(lambda: _read(checkpoint, like, prefix, left_out))
    sums, records = sum_up(arrays), checkpoint.manifest().arrays

    def compare() -> None:
        # The manifest's checksums come from the saving devices. Replicas are read separately, so check each.
        for name, checksum in sums.items():
            if {int(shard.data) for shard in checksum.addressable_shards} - {records[name].checksum}:
                with reaching("checkpoint"):
                    checkpoint.check(unchecked)  # If a file is damaged, this names it.
                raise checkpoint.holder(name).damage(f"{name} does not match its checksum")

    together(compare)
    return {
        name: conversion.from_stored(arrays[name], records[name])
        if x.size
        else jnp.zeros(x.shape, x.dtype, device=x.sharding)
        for name, x in like.items()
    }


def restore_weights(
    checkpoint: Checkpoint, like: Shapes, left_out: Collection[str] = ()
) -> dict[str, jax.Array]:
    """Restores the model as it was evaluated, with a weight's moving average in its place if there is one.

    `like` and `left_out` have the names under `parameters.`. In all else it is like `restore_arrays`.
    """
    with reaching("checkpoint"):
        records = checkpoint.manifest().arrays
    weights = {n: r for n, r in records.items() if n.startswith("parameters") and n not in left_out}
    _check_arrays(checkpoint, weights, like)
    sources = {name: evaluated_name(name, records) for name in like}
    wanted = {
        source: like[name] if source == name else like[name].update(dtype=jnp.dtype(records[source].dtype))
        for name, source in sources.items()
    }
    arrays = restore_arrays(checkpoint, wanted, left_out=records.keys() - wanted.keys())
    return {
        name: x if (x := arrays.pop(source)).dtype == like[name].dtype else x.astype(like[name].dtype)
        for name, source in sources.items()
    }


def _read(
    checkpoint: Checkpoint, like: Shapes, prefix: str, left_out: Collection[str]
) -> tuple[dict[str, jax.Array], list[str]]:
    """Also returns the files that Orbax read unverified. Verifying those first would read them twice."""
    wanted = {name: conversion.abstract_stored(array) for name, array in like.items() if array.size}
    with reaching("checkpoint"):
        manifest = checkpoint.manifest()
        records = {n: r for n, r in manifest.arrays.items() if n.startswith(prefix) and n not in left_out}
        _check_arrays(checkpoint, records, like)
        metadata = {chunks.metadata_file(name) for name in wanted}
        folders = [checkpoint, base] if (base := checkpoint.base()) else [checkpoint]
        for folder in folders:
            folder.check([n for n in folder.manifest().files if not (CHUNK.fullmatch(n) or n in metadata)])
        shapes = in_parallel(functools.partial(chunks.stored_chunk, checkpoint), wanted)
        grids = dict(zip(wanted, shapes, strict=True))
        if not isinstance(checkpoint.path, LocalPath):
            return streaming.download(checkpoint, wanted, grids), []
        unchecked = sorted({file for name, x in wanted.items() for file in _own_files(name, x, grids[name])})
        try:
            arrays: dict[str, jax.Array] = {}
            for folder in folders:
                if own := {name: x for name, x in wanted.items() if checkpoint.holder(name) is folder}:
                    arrays |= shards.read(Path(str(folder.path / ARRAYS)), own, bool(prefix or left_out))
            return arrays, unchecked
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:
            checkpoint.check(unchecked)  # Raises if the cause is a damaged file.
            raise StorageError(f"checkpoint: cannot read {checkpoint.path}: {error!r}") from error


def _own_files(name: str, like: jax.ShapeDtypeStruct, chunk: chunks.Shape) -> Iterator[str]:
    for region in streaming.own_regions(like).values():
        yield from (file for file, _ in chunks.overlapping(name, region, chunk))


def _check_arrays(checkpoint: Checkpoint, records: dict[str, ArrayRecord], like: Shapes) -> None:
    saved = {name: f"{record.dtype}{record.shape}" for name, record in records.items()}
    wanted = {name: f"{conversion.dtype_name(array)}{list(array.shape)}" for name, array in like.items()}
    names = sorted(saved | wanted, key=lambda name: (not name.startswith("parameters."), name))
    differences = [
        f"{name} is {saved.get(name, 'absent')} there, and {wanted.get(name, 'absent')} here"
        for name in names
        if saved.get(name) != wanted.get(name)
    ]
    if (more := len(differences) - _MOST_DIFFERENCES) > 0:
        differences[_MOST_DIFFERENCES:] = [f"and {more} more"]
    if differences:
        raise CheckpointError(f"{checkpoint.path} does not fit this model: {'; '.join(differences)}.")
