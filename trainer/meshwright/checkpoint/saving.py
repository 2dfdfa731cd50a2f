"""Asynchronous saves. Each host writes its own shards, and then the lead commits them with a manifest."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from meshwright.checkpoint.base import Base
from meshwright.checkpoint.checksum import Checksums, checksums
from meshwright.checkpoint.conversion import dtype_name, to_stored
from meshwright.checkpoint.finite import NotFiniteError, not_finite
from meshwright.checkpoint.host_agreement import agree
from meshwright.checkpoint.replicas import checksums_and_strays, first_copy
from meshwright.checkpoint.writing import Written, begin_writing, reason_of, with_files
from meshwright.events import Notice, Report, Saved
from meshwright.events.progress import Stage, mark
from meshwright.spec import ResolvedJob
from meshwright.spec.credentials import without_credentials
from meshwright.storage import ArrayRecord, Checkpoint, Claim, Manifest, StorageError
from meshwright.storage.best import Score, best_steps, score_of
from meshwright.storage.manifest import Standing

_LONGEST_PAUSE_SECONDS = 60


class _Failure(NamedTuple):
    """The lead's account of a save that failed, which every host gets."""

    message: str
    seconds: float
    """The time since the first try to save this step began."""


class _Conclusion(NamedTuple):
    """What every host learns of a save."""

    has_base: bool
    """Whether the base is committed. It may be so even though the checkpoint failed."""
    scores: list[Score]
    """Of the checkpoints that remain."""
    failure: _Failure | None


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
        frozen: Collection[str] = (),
        base: Base | None = None,
        scores: Collection[Score] = (),
    ) -> None:
        """The arrays in `unbounded` may hold values that are not finite. The lead adds `attachments`.

        The `frozen` arrays are written once, to a base. An earlier attempt may have left that `base`, and
        checkpoints with `scores`.
        """
        self._claim, self._spec, self._data_fingerprint = claim, spec, data_fingerprint
        self._report, self._unbounded, self._attachments = report, unbounded, attachments
        self._sum_up, self._frozen, self._base = sum_up, set(frozen), base if frozen else None
        self._scores = list(scores)
        self._committer = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._pending: Future[Any] | None = None
        self._failure: _Failure | None = None
        self._failures, self._retry_at = 0, 0.0
        self._step, self._began = -1, 0.0
        self._standing: Standing | None = None
        self._has_leftovers = True  # Earlier attempts may have left unfinished saves.
        self._kept = [score.step for score in scores]

    def save(
        self, step: int, data_position: int, arrays: dict[str, jax.Array], standing: Standing | None = None
    ) -> None:
        """Returns once the arrays are copied off the devices, so that the next step may overwrite them."""
        self.wait()
        if step != self._step:
            self._step, self._began = step, time.monotonic()
        stored, self._standing = to_stored(arrays), standing
        sums, strays = checksums_and_strays(stored, self._sum_up)
        if strays:  # This happens if a GPU adds in a different order on each replica.
            self._report(Notice(f"The copies of {strays[0]} differ at step {step}, so the first is saved."))
            stored |= {name: first_copy(stored[name]) for name in strays}
            sums, _ = checksums_and_strays(stored)
        changing = {name: x for name, x in stored.items() if name not in self._frozen}
        if names := not_finite({name: x for name, x in changing.items() if name not in self._unbounded}):
            raise NotFiniteError(names[0], step)
        records = {
            name: ArrayRecord(list(x.shape), dtype_name(x), sums.get(name, 0)) for name, x in arrays.items()
        }
        document = without_credentials(self._spec.document())
        manifest = Manifest(
            step, document, data_position, self._data_fingerprint, records, {}, standing=standing
        )
        files = {} if jax.process_index() else self._attachments()
        writes = self._begin_base(records, stored, files)
        if self._base:
            shared = self._base.shared(files)
            manifest = dataclasses.replace(manifest, base=self._base.record(shared))
            files = {name: content for name, content in files.items() if name not in shared}
        writes.append(begin_writing(self._claim, self._claim.checkpoint(step), changing, files))
        conclude = functools.partial(self._conclude, manifest)
        self._pending = self._committer.submit(agree, "save", lambda: [write() for write in writes], conclude)

    def scores(self) -> list[Score]:
        """Of the checkpoints that are kept. It waits for the last save, so that every host has the same."""
        self.wait()
        return self._scores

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
        has_base, scores, failure = pending.result()
        self._base, self._scores = self._base if has_base else None, [Score(*score) for score in scores]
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
            self.save(self._step, data_position, arrays, self._standing)
            self.wait()

    def _begin_base(
        self, records: dict[str, ArrayRecord], stored: dict[str, jax.Array], files: dict[str, bytes]
    ) -> list[Callable[[], Written]]:
        """Begins to write a base, unless there is one whose checksums are those of the frozen arrays."""
        frozen = {name: record for name, record in records.items() if name in self._frozen}
        if not frozen or (self._base and self._base.arrays == frozen):
            return []
        self._base = base = Base.new(self._claim, frozen, files)
        arrays = {name: x for name, x in stored.items() if name in frozen}
        return [begin_writing(self._claim, base.folder, arrays, base.shared(files))]

    def _conclude(self, manifest: Manifest, results: list[list[Written]]) -> _Conclusion:
        """Commits a new base, and then the checkpoint. The lead runs this once all hosts have written."""
        checkpoint, base, has_base = self._claim.checkpoint(manifest.step), self._base, False
        *of_new_base, of_step = zip(*results, strict=True)
        try:
            if base and of_new_base:
                self._commit_base(base, *of_new_base)
            elif base:
                has_base = True  # An outage in the next line is no reason to write it again.
                if not (has_base := base.folder.is_committed()):
                    raise OSError(f"its base, {base.folder.path}, is no longer there")
            has_base = base is not None
            self._claim.commit(manifest := with_files(manifest, of_step))
        except OSError as error:
            self._has_leftovers = True
            with contextlib.suppress(OSError):  # Then the next save removes them.
                self._claim.remove_unfinished(base.folder if base and has_base else None)
            message = f"Cannot save {checkpoint.path}: {reason_of(error)}."
            self._report(Notice(f"{message} Saving will be tried again."))
            return _Conclusion(has_base, self._scores, _Failure(message, time.monotonic() - self._began))
        scores = [score for score in (*self._scores, score_of(manifest.step, manifest.standing)) if score]
        kept = self._prune(checkpoint, scores)
        scores = [score for score in scores if score.step in kept]
        best = next(iter(best_steps(scores, 1)), None)
        self._report(Saved(checkpoint.step, str(checkpoint.path), manifest.bytes, kept, best))
        return _Conclusion(has_base, scores, None)

    def _commit_base(self, base: Base, results: Sequence[Written]) -> None:
        self._claim.commit_base(base.folder, manifest := with_files(base.manifest(), results))
        size = f"{manifest.bytes / 1e6:,.1f} MB"
        self._report(Notice(f"The checkpoints share the frozen weights ({size}) in {base.folder.path}."))

    def _prune(self, newest: Checkpoint, scores: list[Score]) -> list[int]:
        """Returns the steps that are known to remain."""
        options = self._spec.checkpoint
        best = best_steps(scores, options.keep_best or 0)
        try:
            self._kept = self._claim.prune(options.keep, options.keep_every_steps, best)
            if self._has_leftovers:
                self._claim.remove_unfinished(self._base.folder if self._base else None)
            self._has_leftovers = False
        except OSError as error:
            self._has_leftovers = True
            self._kept = sorted({*self._kept, *best, newest.step})
            self._report(Notice(f"Cannot remove old checkpoints for now: {reason_of(error)}."))
        return self._kept
