"""Saves and restores one host's shards with Orbax, in a local folder and without the other hosts.

Orbax's checkpointers synchronize hosts with barriers, where all would wait for hours if one host failed.
Its handler has no barriers. It writes one file for each chunk, so the hosts' folders merge into one
Orbax checkpoint, and a host can tell which files it needs. For a bucket, Orbax writes only the metadata.
"""

import asyncio
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from meshwright.checkpoint.streaming import chunk_of

# Replicas share the writing of an array only where that does not make tiny files.
_LEAST_SHARED_BYTES = 2**22

# Orbax saves the shards of one replica, and no shard belongs to this one.
_NO_REPLICA = -1


def begin_writing(folder: Path, arrays: dict[str, jax.Array]) -> Callable[[], None]:
    """Returns once the shards are copied off the devices. Call the result to wait until they are written."""
    return _begin(
        folder,
        arrays,
        min_slice_bytes_for_replica_parallel=_LEAST_SHARED_BYTES,
        balance_arrays_across_replicas=True,  # Otherwise one replica's hosts write everything on GPUs.
    )


def begin_describing(folder: Path, arrays: dict[str, jax.Array]) -> Callable[[], None]:
    """Like `begin_writing`, but writes only the metadata for the chunks that `streaming` uploads."""
    grids = {name: chunk_of(array) for name, array in arrays.items()}
    finish_metadata = _begin(folder, arrays, replica_id=_NO_REPLICA, use_replica_parallel=False)

    def finish() -> None:
        finish_metadata()
        for name, chunk in grids.items():
            file = folder / name / ".zarray"
            file.write_text(json.dumps(json.loads(file.read_bytes()) | {"chunks": chunk}))

    return finish


def _begin(folder: Path, arrays: dict[str, jax.Array], **options: Any) -> Callable[[], None]:
    logging.getLogger("absl").addFilter(_is_worth_logging)
    folder.mkdir()
    saving = _handler(**options).async_save(epath.Path(folder), args=ocp.args.PyTreeSave(arrays))
    writes = asyncio.run(saving)

    def finish() -> None:
        errors = []
        for write in writes:
            try:
                write.result()
            except Exception as error:  # Wait for the rest too, so that few writes outlast the folder.
                errors.append(error)
        if errors:
            raise errors[0]
        (folder / "commit_success.txt").write_text(
            "Orbax looks for this. Meshwright goes by manifest.json.\n"
        )

    return finish


def read(folder: Path, like: dict[str, jax.ShapeDtypeStruct], is_part: bool) -> dict[str, jax.Array]:
    placements = ocp.checkpoint_utils.construct_restore_args(like)
    arguments = ocp.args.PyTreeRestore(like, placements, partial_restore=is_part)
    return _handler().restore(epath.Path(folder), args=arguments)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops Orbax's traceback for a failed write. It raises the error too, and that is reported."""
    return not (record.exc_info and "orbax" in record.pathname)


def _handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    host = jax.process_index()
    arrays = ocp.type_handlers.ArrayHandler(primary_host=host, **options)
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        multiprocessing_options=ocp.options.MultiprocessingOptions(
            primary_host=host, active_processes={host}
        ),
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, arrays)),
    )
