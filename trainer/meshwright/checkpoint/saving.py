"""Asynchronous saves. Each host writes its own shards, and then the lead commits them with a manifest."""

import contextlib
import dataclasses
import functools
import os
import re
import socket
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from meshwright.checkpoint import shards, streaming
from meshwright.checkpoint.checksum import Checksums, checksums
from meshwright.checkpoint.conversion import dtype_name, to_stored
from meshwright.checkpoint.finite import NotFiniteError, not_finite
from meshwright.checkpoint.host_agreement import agree
from meshwright.checkpoint.replicas import checksums_and_strays, first_copy
from meshwright.events import Notice, Report, Saved
from meshwright.events.progress import Stage, mark
from meshwright.spec import ResolvedJob
from meshwright.spec.credentials import without_credentials
from meshwright.storage import ArrayRecord, Checkpoint, Claim, LocalPath, Manifest, StorageError
from meshwright.storage.checkpoint import ARRAYS, CHUNK, Files

_LONGEST_PAUSE_SECONDS = 60


class _Failure(NamedTuple):
    """The lead's account of a save that failed, which every host gets."""

    message: str
    seconds: float
    """The time since the first try to save this step began."""


class Saver:
    """Every host makes the same calls, at the same steps. A save that fails is reported, and not raised."""

    def __init__(
        self,
        claim: Claim,
        spec: ResolvedJob,
        data_fingerprint: str,
        report: Report,
        unbounded: Collection[str] = (),
        attachments: Callable[[], dict[str, bytes]] = dict,
        sum_up: Checksums = checksums,
    ) -> None:
        """The arrays in `unbounded` may hold values that are not finite. The lead adds `attachments`."""
        self._claim, self._spec, self._data_fingerprint = claim, spec, data_fingerprint
        self._report, self._unbounded, self._attachments = report, unbounded, attachments
        self._sum_up = sum_up
        self._committer = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._pending: Future[Any] | None = None
        self._failure: _Failure | None = None
        self._failures, self._retry_at = 0, 0.0
        self._step, self._began = -1, 0.0
        self._has_leftovers = True  # Earlier attempts may have left unfinished saves.
        self._kept: list[int] = []

    def save(self, step: int, data_position: int, arrays: dict[str, jax.Array]) -> None:
        """Returns once the arrays are copied off the devices, so that the next step may overwrite them."""
        self.wait()
        if step != self._step:
            self._step, self._began = step, time.monotonic()
        stored = to_stored(arrays)
        sums, strays = checksums_and_strays(stored, self._sum_up)
        if strays:  # This happens if a GPU adds in a different order on each replica.
            self._report(Notice(f"The copies of {strays[0]} differ at step {step}, so the first is saved."))
            stored |= {name: first_copy(stored[name]) for name in strays}
            sums, _ = checksums_and_strays(stored)
        if names := not_finite({name: x for name, x in stored.items() if name not in self._unbounded}):
            raise NotFiniteError(names[0], step)
        records = {
            name: ArrayRecord(list(x.shape), dtype_name(x), sums.get(name, 0)) for name, x in arrays.items()
        }
        checkpoint = self._claim.checkpoint(step)
        document = without_credentials(self._spec.document())
        manifest = Manifest(step, document, data_position, self._data_fingerprint, records, files={})
        conclude = functools.partial(self._conclude, checkpoint, manifest)
        self._pending = self._committer.submit(agree, "save", self._begin(checkpoint, stored), conclude)

    def wants_to_retry(self) -> bool:
        """Whether the last save failed long enough ago. It may turn true at different steps on each host."""
        return self._pending is None and self._failure is not None and time.monotonic() >= self._retry_at

    def check(self) -> None:
        """Raises `CheckpointError` if the save in the background found that this attempt was replaced."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        failure = pending.result()
        self._failure, self._failures = (_Failure(*failure), self._failures + 1) if failure else (None, 0)
        longest = min(self._spec.checkpoint.retry_seconds / 5, _LONGEST_PAUSE_SECONDS)
        self._retry_at = time.monotonic() + min(2 ** (min(self._failures, 16) - 1), longest)

    def finish(self, data_position: int, arrays: dict[str, jax.Array]) -> None:
        """Waits for the last save, and retries it with `arrays`. Raises `StorageError` if it gives up."""
        mark(Stage.SAVING, part=(part := 1))
        self.wait()
        while failure := self._failure:
            if failure.seconds >= self._spec.checkpoint.retry_seconds:
                raise StorageError(
                    f"{failure.message} Gave up after {failure.seconds:.0f} s (checkpoint.retry_seconds)."
                )
            mark(Stage.SAVING, part=(part := part + 1))
            time.sleep(max(self._retry_at - time.monotonic(), 0))
            self.save(self._step, data_position, arrays)
            self.wait()

    def _begin(self, checkpoint: Checkpoint, arrays: dict[str, jax.Array]) -> Callable[[], Files | str]:
        """Copies this host's shards. Returns a function that writes them and gives the files or an error."""
        host, cleanup = jax.process_index(), contextlib.ExitStack()
        attachments = {} if host else self._attachments()
        try:
            # Where a mount has gone, the folder beneath it would take the files without complaint.
            if isinstance(checkpoint.path, LocalPath) and not self._claim.exists():
                raise OSError(f"{self._claim.path} is no longer there")
            draft = cleanup.enter_context(checkpoint.drafting(host))
            if isinstance(checkpoint.path, LocalPath):
                finish_draft, upload = shards.begin_writing(draft / ARRAYS, arrays), None
            else:
                finish_draft = shards.begin_describing(draft / ARRAYS, arrays)
                upload = streaming.begin_upload(checkpoint, arrays)
        except (OSError, ValueError) as error:
            cleanup.close()
            return functools.partial(_reason, error)

        def write() -> Files | str:
            try:
                with cleanup:
                    finish_draft()
                    uploaded = upload() if upload else {}
                    for name, content in attachments.items():
                        (draft / name).parent.mkdir(parents=True, exist_ok=True)
                        (draft / name).write_bytes(content)
                    # Every host has written the same metadata, and the lead's is kept.
                    return uploaded | checkpoint.publish(
                        draft, [n for n in draft.files() if not host or CHUNK.fullmatch(n)]
                    )
            except Exception as error:  # TensorStore reports a full disk as a ValueError, and Orbax wraps it.
                return _reason(error)

        return write

    def _conclude(
        self, checkpoint: Checkpoint, manifest: Manifest, results: list[Files | str]
    ) -> _Failure | None:
        """Adds the hosts' files to `manifest` and commits it. The lead runs this once all have written."""
        reasons = [result for result in results if isinstance(result, str)]
        files = sorted(item for result in results if isinstance(result, dict) for item in result.items())
        sizes, crcs = {name: size for name, (size, _) in files}, {name: crc for name, (_, crc) in files}
        manifest = dataclasses.replace(manifest, files=sizes, crc32=crcs)
        if not reasons:
            try:
                self._claim.commit(manifest)
            except OSError as error:
                reasons.append(_reason(error))
        if reasons:
            self._has_leftovers = True
            with contextlib.suppress(OSError):  # Then the next save removes them.
                self._claim.remove_unfinished()
            message = f"Cannot save {checkpoint.path}: {reasons[0]}."
            self._report(Notice(f"{message} Saving will be tried again."))
            return _Failure(message, time.monotonic() - self._began)
        self._report(Saved(checkpoint.step, str(checkpoint.path), manifest.bytes, self._prune(checkpoint)))
        return None

    def _prune(self, newest: Checkpoint) -> list[int]:
        """Returns the steps that are known to remain."""
        options = self._spec.checkpoint
        try:
            self._kept = self._claim.prune(options.keep, options.keep_every_steps)
            if self._has_leftovers:
                self._claim.remove_unfinished()
            self._has_leftovers = False
        except OSError as error:
            self._has_leftovers = True
            self._kept = sorted({*self._kept, newest.step})
            self._report(Notice(f"Cannot remove old checkpoints for now: {_reason(error)}."))
        return self._kept


def _reason(error: BaseException) -> str:
    # TensorStore's message is mostly paths, with the system's error at its end.
    code = re.search(r"os_error_code='(\d+)'", str(error))
    text = (
        os.strerror(int(code[1])) if code else getattr(error, "strerror", None) or str(error) or repr(error)
    )
    where = f" (on host {jax.process_index()}, {socket.gethostname()})" if jax.process_count() > 1 else ""
    return text.strip().replace("\n", " ").removesuffix(".") + where
