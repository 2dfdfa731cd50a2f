"""Restores onto any mesh. Each host reads only its own shards, and every value is checked."""

from pathlib import Path

import jax
import orbax.checkpoint as ocp

from meshwright.checkpoint.checksum import checksums
from meshwright.storage import Checkpoint, CheckpointError, Manifest


def restore_arrays(checkpoint: Checkpoint, like: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """`like` gives each array's shape, type and sharding. Every host must call this."""
    manifest = checkpoint.manifest()
    _check_arrays(checkpoint.path, manifest, like)
    for name, size in manifest.files.items():
        path = checkpoint.path / name
        if not path.is_file() or path.stat().st_size != size:
            raise _damaged(checkpoint.path, f"{name} is missing or has the wrong size")
    arguments = ocp.args.PyTreeRestore(like, ocp.checkpoint_utils.construct_restore_args(like))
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
    return arrays


def _check_arrays(path: Path, manifest: Manifest, like: dict[str, jax.ShapeDtypeStruct]) -> None:
    saved = {name: f"{record.dtype}{record.shape}" for name, record in manifest.arrays.items()}
    wanted = {name: f"{array.dtype.name}{list(array.shape)}" for name, array in like.items()}
    for name in sorted(saved.keys() | wanted.keys()):
        if saved.get(name) != wanted.get(name):
            raise CheckpointError(
                f"{path} does not fit this job: {name} is {saved.get(name, 'absent')} there, "
                f"and {wanted.get(name, 'absent')} here."
            )


def _damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: {how}. Move it away, or resume with --step, to go on from an earlier one."
    )
