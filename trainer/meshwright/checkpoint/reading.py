"""Restores onto any mesh. Each host reads only its own shards, and every value is checked."""

from collections.abc import Collection
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from meshwright.checkpoint import stored
from meshwright.checkpoint.checksum import checksums
from meshwright.storage import ArrayRecord, Checkpoint, CheckpointError


def restore_arrays(
    checkpoint: Checkpoint, like: dict[str, jax.ShapeDtypeStruct], part: Collection[str] | None = None
) -> dict[str, jax.Array]:
    """`like` gives the shape, type and sharding of every array, or of those in `part`. On every host."""
    manifest = checkpoint.manifest()
    records = {name: record for name, record in manifest.arrays.items() if part is None or name in part}
    _check_arrays(checkpoint.path, records, like)
    for name, size in manifest.files.items():
        path = checkpoint.path / name
        if not path.is_file() or path.stat().st_size != size:
            raise _damaged(checkpoint.path, f"{name} is missing or has the wrong size")
    wanted = {name: stored.abstract_stored(array) for name, array in like.items() if array.size}
    placements = ocp.checkpoint_utils.construct_restore_args(wanted)
    arguments = ocp.args.PyTreeRestore(wanted, placements, partial_restore=part is not None)
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as orbax:
            arrays = orbax.restore(checkpoint.arrays, args=arguments)
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Damage can show as any error of Orbax's, TensorStore's or JSON's.
        raise _damaged(checkpoint.path, repr(error)[:200]) from error
    # Orbax restores a flipped bit without complaint. Replicas are read separately, so each one is checked.
    for name, checksum in checksums(arrays).items():
        if any(int(shard.data) != manifest.arrays[name].checksum for shard in checksum.addressable_shards):
            raise _damaged(checkpoint.path, f"{name} does not match its checksum")
    return {
        name: stored.from_stored(arrays[name], records[name])
        if x.size
        else jnp.zeros(x.shape, x.dtype, device=x.sharding)
        for name, x in like.items()
    }


def _check_arrays(path: Path, records: dict[str, ArrayRecord], like: dict[str, jax.ShapeDtypeStruct]) -> None:
    saved = {name: f"{record.dtype}{record.shape}" for name, record in records.items()}
    wanted = {name: f"{stored.dtype_name(array)}{list(array.shape)}" for name, array in like.items()}
    for name in sorted(saved.keys() | wanted.keys()):
        if saved.get(name) != wanted.get(name):
            raise CheckpointError(
                f"{path} does not fit this model: {name} is {saved.get(name, 'absent')} there, "
                f"and {wanted.get(name, 'absent')} here."
            )


def _damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: {how}. Move it away, or resume with --step, to go on from an earlier one."
    )
