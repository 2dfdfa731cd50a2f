"""Asynchronous saves. Each host writes its own shards, and then the lead commits them with a manifest."""

from concurrent.futures import Future, ThreadPoolExecutor

import jax
import orbax.checkpoint as ocp

from meshwright.checkpoint.replicas import checksums_and_strays, first_copy
from meshwright.checkpoint.stored import dtype_name, to_stored
from meshwright.events import Notice, Report, Saved
from meshwright.spec import JobSpec
from meshwright.storage import ArrayRecord, Checkpoint, CheckpointError, Claim, Manifest
from meshwright.storage.files import flush

# Orbax gives up after 20 minutes by default, which a large state on a slow disk can need.
_TIMEOUT_SECONDS = 4 * 3600


class Saver:
    """Every host makes the same calls, at the same steps."""

    def __init__(self, claim: Claim, spec: JobSpec, data_fingerprint: str, report: Report) -> None:
        self._claim = claim
        self._spec = spec
        self._data_fingerprint = data_fingerprint
        self._report = report
        self._orbax = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(), timeout_secs=_TIMEOUT_SECONDS)
        self._committer = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._pending: Future[None] | None = None

    def save(self, step: int, data_position: int, arrays: dict[str, jax.Array]) -> None:
        """Returns once the arrays are copied off the devices, so that the next step may overwrite them."""
        self.wait()
        checkpoint = self._claim.checkpoint(step)
        stored = to_stored(arrays)
        sums, strays = checksums_and_strays(stored)
        if strays:  # As where a GPU adds in a different order on each replica.
            self._report(Notice(f"The copies of {strays[0]} differ at step {step}, so the first is saved."))
            stored |= {name: first_copy(stored[name]) for name in strays}
            sums, _ = checksums_and_strays(stored)
        try:
            self._orbax.save(checkpoint.arrays, args=ocp.args.PyTreeSave(stored))
        except OSError as error:
            raise _failure(checkpoint, error) from error
        records = {
            name: ArrayRecord(list(x.shape), dtype_name(x), sums.get(name, 0)) for name, x in arrays.items()
        }
        self._pending = self._committer.submit(self._commit, checkpoint, data_position, records)

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _commit(self, checkpoint: Checkpoint, data_position: int, records: dict[str, ArrayRecord]) -> None:
        try:
            self._orbax.wait_until_finished()
            if jax.process_index() != 0:
                return
            files = {}
            for path in (checkpoint.arrays, *sorted(checkpoint.arrays.rglob("*"))):
                flush(path)
                if path.is_file():
                    files[path.relative_to(checkpoint.path).as_posix()] = path.stat().st_size
            manifest = Manifest(
                checkpoint.step, self._spec.document(), data_position, self._data_fingerprint, records, files
            )
            self._claim.commit(manifest)
            self._claim.prune(self._spec.checkpoint.keep)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise _failure(checkpoint, error) from error
        kept = [kept.step for kept in self._claim.directory.checkpoints()]
        self._report(Saved(checkpoint.step, str(checkpoint.path), manifest.bytes, kept))


def _failure(checkpoint: Checkpoint, error: Exception) -> CheckpointError:
    return CheckpointError(f"Cannot save {checkpoint.path}: {str(error).splitlines()[0][:300]}")
