"""What a user can do with jobs. Operations change the store alone, and the scheduler does the rest."""

import asyncio
import contextlib
import functools
import hashlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TypeVar

from meshwright.events import Failed, FailureCode, Notice, Step
from meshwright.launch import Assignment
from meshwright.spec import Document, InputError, JobPlan, JobSpec, apply_overrides, check_change, parse_job
from meshwright.storage import CheckpointError, StorageError, StorageRoot, check_sources
from meshwright_client.documents import with_chip
from meshwright_service.cluster import Cluster, Node
from meshwright_service.jobs import admission, checkpoints, profiling
from meshwright_service.jobs.errors import Conflict, DuplicateRequest, PlanFailed, UnknownJob
from meshwright_service.jobs.feed import Feed
from meshwright_service.scheduler import (
    Planning,
    carried_over,
    free_nodes,
    mark_avoided,
    request_stop,
    same_work,
)
from meshwright_service.store import Entry, Job, Recovery, State, StateChange, Store, StoredCheckpoint, Update

_Result = TypeVar("_Result")
_LONGEST_REQUEST_ID = 200
_TRACEBACK_LINES = 12


@dataclass(frozen=True)
class NodeUse:
    node: Node
    job_ids: list[str]


class Jobs:
    def __init__(self, store: Store, cluster: Cluster, storage: StorageRoot) -> None:
        self._store, self._cluster, self._storage = store, cluster, storage
        self._feed = Feed(store)
        self.reports = store.reports
        self.planning = Planning(cluster)
        # Held from checking who uses a directory, or that a job has ended, until acting on it.
        self._claiming = asyncio.Lock()

    async def submit(
        self, spec_json: str, request_id: str = "", code: bytes = b"", force: bool = False
    ) -> Job:
        if len(request_id) > _LONGEST_REQUEST_ID:
            raise InputError(f"request_id: it may have at most {_LONGEST_REQUEST_ID} characters.")
        document = admission.parse_object("spec_json", spec_json)
        digest = hashlib.sha256(json.dumps([document, force], sort_keys=True).encode() + code).hexdigest()
        async with self._claiming:
            if request_id and (earlier := self._store.request(request_id)):
                if earlier[1] != digest:
                    raise DuplicateRequest(
                        f"request_id: it made job {earlier[0]}, which has another spec or other code."
                    )
                return self.get(earlier[0])
            job_id = f"j{secrets.token_hex(5)}"
            spec = self._storage.with_default_paths(admission.fit(document, self._cluster.capacity()), job_id)
            directory = await self._check_files(spec, code)
            now = time.time()
            update = Update(
                Job(job_id, with_chip(document, spec), spec.document(), directory, now, now, force=force), now
            )
            update.add(StateChange(State.PREPARING))
            self._store.create(update, request_id or None, digest, code)
            return update.job

    def check(self, spec_json: str) -> None:
        """Refuses a job that is wrong in itself, or that this cluster could never run."""
        admission.fit(admission.parse_object("spec_json", spec_json), self._cluster.capacity())

    async def plan(self, spec_json: str, code: bytes = b"", compile: bool = False) -> JobPlan:
        spec = admission.suppose(admission.parse_object("spec_json", spec_json), self._cluster.capacity())
        await asyncio.to_thread(admission.check_code, spec, code, self._cluster.embedded)
        outcome = await self.planning.plan(Assignment("plan", spec.document(), compile=compile), code)
        if not isinstance(outcome, Failed):
            return JobPlan.model_validate(outcome.plan)
        if outcome.code == FailureCode.BAD_INPUT:
            raise InputError(outcome.message)
        raise PlanFailed("\n".join([outcome.message, *outcome.traceback.splitlines()[-_TRACEBACK_LINES:]]))

    def stop(self, job_id: str, now: bool = False) -> Job:
        update = Update(self.get(job_id), time.time())
        request_stop(update, now)
        self._store.save(update)
        return update.job

    async def resume(
        self, job_id: str, step: int | None, overrides_json: str, force: bool = False
    ) -> tuple[Job, list[str]]:
        """Also returns notes on what the overrides change."""
        overrides = admission.parse_object("overrides_json", overrides_json or "{}")
        if step is not None and not 0 <= step < 2**31:
            raise InputError(f"step: expected the step of a checkpoint, got {step}.")
        async with self._claiming:
            job = self._ended(job_id, "resumed")
            _check_resume(job, step, overrides)
            before = parse_job(job.spec, may_be_prepared=True)
            requested = apply_overrides(job.requested, overrides)
            admission.parse_object("the changed job", json.dumps(requested))
            spec = admission.fit(requested, self._cluster.capacity(), before)
            if spec.kind != before.kind:
                raise InputError(
                    f"{spec.kind}: job {job.id} is a {before.kind}, and stays one. Submit a new job."
                )
            found = await self._on_disk(functools.partial(checkpoints.has_starting_point, step), job)
            # A job that never trained may have been refused for not matching what its directory holds.
            has_work = found and job.attempt > 0
            # The default follows --storage, which may have changed since.
            directory = spec.checkpoint.directory or before.checkpoint.directory
            if has_work and directory != before.checkpoint.directory:
                raise InputError(
                    "checkpoint.directory: a job stays with its checkpoints. "
                    "To go on from another directory, submit a new job with it."
                )
            spec = self._storage.with_default_paths(spec.replace("checkpoint", directory=directory), job.id)
            notes = check_change(before, spec) if has_work else []
            if job.is_script:
                notes.append("A script has no checkpoint, so it runs again from the start.")
            directory = await self._check_files(spec, self._store.code(job.id))
            update = Update(job, now := time.time())
            update.set(directory=directory, requested=with_chip(requested, spec), spec=spec.document())
            if same_work(before, spec):
                update.set(force=force or job.force, plan=carried_over(job.plan, spec))
            else:
                update.set(force=force, plan=None)
            saved = (job.recovery.saved_step if step is None else step) if has_work else 0
            update.set(from_step=step, queued_at=now, recovery=Recovery(saved_step=saved))
            update.move(State.PREPARING)
            for note in notes:
                update.add(Notice(note))
            self._store.save(update)
            return update.job, notes

    async def delete(self, job_id: str, with_checkpoints: bool) -> None:
        async with self._claiming:
            job = self._ended(job_id, "deleted")
            if with_checkpoints and not job.is_script:
                if others := [other for other in self._store.jobs_in(job.directory) if other.id != job.id]:
                    raise Conflict(
                        f"Job {others[0].id} also keeps its checkpoints in {job.directory}. "
                        "Delete that job first, or this one without --checkpoints."
                    )
                await self._on_disk(checkpoints.delete_checkpoints, job)
            while self._store.delete_some_steps(job.id):
                await asyncio.sleep(0)
            self._store.delete(job.id)

    def get(self, job_id: str) -> Job:
        if (job := self._store.job(job_id)) is None:
            raise UnknownJob(job_id)
        return job

    def page(self, before: int | None, limit: int) -> tuple[list[Job], int | None]:
        return self._store.page(before, limit)

    def result(self, job: Job) -> str | None:
        """The JSON of what a script returned, once it has succeeded."""
        return self._store.result(job.id) if job.state is State.SUCCEEDED else None

    def history(self, job_id: str, cursor: int, follow: bool, output: bool = False) -> AsyncIterator[Entry]:
        return self._feed.entries(
            functools.partial(self._store.history, output=output), job_id, cursor, follow
        )

    def logs(self, job_id: str, cursor: int, follow: bool) -> AsyncIterator[Entry]:
        return self._feed.entries(self._store.logs, job_id, cursor, follow)

    def metrics(self, job_id: str, after_step: int, limit: int) -> list[Step]:
        return self._store.metrics(self.get(job_id).id, after_step, limit)

    async def checkpoints(self, job_id: str, verify: bool = False) -> list[StoredCheckpoint]:
        """With `verify`, every file is read and checked."""
        return await self._on_disk(functools.partial(checkpoints.list_checkpoints, verify), self.get(job_id))

    def profile(self, job_id: str, rank: int, seconds: float) -> AsyncIterator[bytes]:
        return profiling.profile(self._cluster, self.reports, self.get(job_id), rank, seconds)

    def live(self) -> list[Job]:
        """Those that have not ended, in their order in line."""
        return sorted(self._store.live_jobs(), key=lambda job: -job.priority)

    def cluster(self) -> tuple[list[NodeUse], bool]:
        """The nodes, and whether more can join."""
        capacity, live = self._cluster.capacity(), self._store.live_jobs()
        holders: dict[str, list[str]] = {}
        for job in live:
            for node_id in {rank.node for rank in job.ranks}:
                holders.setdefault(node_id, []).append(job.id)
        marked = mark_avoided(capacity.nodes, self._store, time.time())
        nodes = free_nodes(marked, [rank for job in live for rank in job.ranks])
        return [NodeUse(node, holders.get(node.id, [])) for node in nodes], capacity.can_grow

    def _ended(self, job_id: str, participle: str) -> Job:
        job = self.get(job_id)
        if not job.state.ended:
            raise Conflict(f"Job {job.id} is {job.state}. Only a job that has ended can be {participle}.")
        return job

    async def _check_files(self, spec: JobSpec, code: bytes) -> str:
        """Returns the real path of the checkpoint directory, which no live job uses."""
        await asyncio.to_thread(admission.check_code, spec, code, self._cluster.embedded)
        if spec.script:
            return ""
        assert spec.checkpoint.directory is not None
        if self._cluster.embedded:
            with contextlib.suppress(StorageError):  # The worker meets it again, and is retried.
                await asyncio.to_thread(check_sources, spec)
        directory = await asyncio.to_thread(checkpoints.real_directory, spec.checkpoint.directory)
        for other in self._store.jobs_in(directory):
            if not other.state.ended:
                raise Conflict(
                    f"checkpoint.directory: job {other.id} is {other.state} in {directory}. "
                    "Stop that job, or use another directory."
                )
        return directory

    async def _on_disk(
        self, work: Callable[[Job, list[StoredCheckpoint], bool], _Result], job: Job
    ) -> _Result:
        try:
            return await asyncio.to_thread(work, job, self._store.checkpoints(job.id), self._cluster.embedded)
        except (CheckpointError, StorageError) as error:
            raise Conflict(str(error)) from None
        except OSError as error:
            raise Conflict(f"checkpoint.directory: cannot use {error.filename}: {error.strerror}.") from None


def _check_resume(job: Job, step: int | None, overrides: Document) -> None:
    if "code" in overrides:
        same_directory = "." if job.is_script else f" with checkpoint.directory={job.checkpoint_directory}"
        raise InputError(
            "code: a job keeps the code that it was sent with. "
            f"To use other code, submit a new job{same_directory}"
        )
    if job.is_script and step is not None:
        raise InputError("step: a script has no checkpoints. Leave it out to run the script again.")
