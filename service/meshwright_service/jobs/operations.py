"""What a user can do with jobs. Operations change the store alone, and the scheduler does the rest.

They share no lock. Each does its slow work in a thread, and then checks and commits with no `await` between.
"""

import asyncio
import concurrent.futures
import dataclasses
import functools
import hashlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from meshwright.events import Evaluated, ExpertLoads, Failed, FailureCode, Sampled, Step
from meshwright.hardware.links import MeasuredLink
from meshwright.launch import Assignment
from meshwright.spec import InputError, JobPlan, JobSpec
from meshwright.storage import CheckpointError, StorageError, StorageRoot
from meshwright.storage.source_check import look_briefly
from meshwright_client.documents import with_chip
from meshwright_service.cluster import Cluster, Node
from meshwright_service.jobs import admission, checkpoints, profiling, resuming
from meshwright_service.jobs.errors import Conflict, DuplicateRequest, PlanFailed, UnknownJob
from meshwright_service.jobs.feed import Feed
from meshwright_service.jobs.links import links_of_check
from meshwright_service.scheduler import Planning, Reason, free_nodes, lies_in, mark_avoided, request_stop
from meshwright_service.store import Entry, Job, Recovery, State, StateChange, Store, StoredCheckpoint, Update

_Result = TypeVar("_Result")
_LONGEST_REQUEST_ID = 200
_TRACEBACK_LINES = 12
# So many, since one that reads a bucket or waits for a mount is gone for long.
_THREADS = 64
_PAUSE_SECONDS = 0.002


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
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS, "operations")
        self._deleting: dict[str, str] = {}
        """The jobs that are being deleted, each with its directory if its checkpoints go too."""

    @property
    def trouble(self) -> str:
        """What is wrong with the service itself, or nothing."""
        return self._store.trouble

    async def submit(
        self, spec_json: str, request_id: str = "", code: bytes = b"", force: bool = False
    ) -> Job:
        if len(request_id) > _LONGEST_REQUEST_ID:
            raise InputError(f"request_id: it may have at most {_LONGEST_REQUEST_ID} characters.")
        digest = await self._in_thread(_digest, spec_json, force, code)
        if earlier := self._earlier(request_id, digest):
            return await self.get(earlier)
        job = await self._in_thread(self._admit, spec_json, code)
        try:
            await _in_parts(self._store.add_code(job.id, code))
            if not (earlier := self._earlier(request_id, digest)):
                self._check_is_free(job)
                now = time.time()
                update = Update(dataclasses.replace(job, created_at=now, queued_at=now, force=force), now)
                update.set(recovery=Recovery(links=self.links()))
                update.add(StateChange(State.PREPARING))
                self._store.create(update, request_id or None, digest)
        finally:
            if code and self._store.state(job.id) is None:
                await asyncio.shield(_in_parts(self._store.delete(job.id)))
        return await self.get(earlier or job.id)

    async def check(self, spec_json: str) -> None:
        """Refuses what `submit` would refuse."""
        self._check_is_free(await self._in_thread(self._admit, spec_json, b""))

    async def plan(
        self, spec_json: str, code: bytes = b"", compile: bool = False, checks_data: bool = False
    ) -> JobPlan:
        """With `checks_data`, the worker that plans also looks for the data's files."""
        links = self.links()

        def assign() -> Assignment:
            spec = admission.suppose(admission.parse_object("spec_json", spec_json), self._cluster.capacity())
            admission.check_code(spec, code, self._cluster.embedded)
            return Assignment("plan", spec.document(), compile=compile, checks_data=checks_data, links=links)

        outcome = await self.planning.plan(await self._in_thread(assign), code)
        if not isinstance(outcome, Failed):
            return JobPlan.model_validate(outcome.plan)
        if outcome.code == FailureCode.BAD_INPUT:
            raise InputError(outcome.message)
        raise PlanFailed("\n".join([outcome.message, *outcome.traceback.splitlines()[-_TRACEBACK_LINES:]]))

    def stop(self, job_id: str, now: bool = False) -> None:
        update = Update(self._stored(job_id), time.time())
        request_stop(update, now)
        self._store.save(update, is_vital=True)

    async def resume(
        self, job_id: str, step: int | None, overrides_json: str, force: bool = False
    ) -> tuple[Job, list[str]]:
        """Also returns notes on what the overrides change."""
        job, capacity = self._ended(job_id, "resumed"), self._cluster.capacity()
        changed = await self._in_thread(resuming.Changed.of, job, step, overrides_json, capacity)
        first_step = await self._on_disk(functools.partial(checkpoints.starting_step, step), job)
        links = self.links()

        def check() -> tuple[Job, list[str]]:
            resumed, spec, notes = changed.resumed(first_step, step, force, self._storage, links)
            return self._located(resumed, spec, self._store.code(job.id)), notes

        resumed, notes = await self._in_thread(check)
        if self._ended(job_id, "resumed").gangs != job.gangs:
            raise Conflict(f"Job {job.id} was resumed by another call meanwhile. Try again.")
        self._check_is_free(resumed)
        self._store.save(resuming.begin(resumed, notes, time.time()))
        return await self.get(job.id), notes

    async def delete(self, job_id: str, with_checkpoints: bool) -> int:
        """Returns how many checkpoints went with the job. A caller that leaves does not break it off."""
        return await asyncio.shield(self._delete(job_id, with_checkpoints))

    async def get(self, job_id: str) -> Job:
        job = self._stored(job_id)
        # Not in one of `_threads`, all of which may be waiting for a disk.
        return self._with_trouble(await asyncio.to_thread(lambda: job.shown))

    def page(self, before: int | None, limit: int) -> tuple[list[Job], int | None]:
        jobs, following = self._store.page(before, limit)
        return list(map(self._with_trouble, jobs)), following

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
        return self._store.metrics(self._stored(job_id).id, after_step, limit)

    async def initial_evaluation(self, job_id: str) -> Evaluated | None:
        job = self._stored(job_id)
        return await self.reports.read(lambda snapshot: snapshot.initial_evaluation(job.id))

    async def samples(self, job_id: str, first_step: int, limit: int) -> list[Sampled]:
        job = self._stored(job_id)
        return await self.reports.read(lambda snapshot: snapshot.samples(job.id, first_step, limit))

    async def expert_loads(self, job_id: str) -> ExpertLoads | None:
        job = self._stored(job_id)
        return await self.reports.read(lambda snapshot: snapshot.expert_loads(job.id))

    async def checkpoints(self, job_id: str, verify: bool = False) -> list[StoredCheckpoint]:
        """With `verify`, every file is read and checked."""
        job = self._stored(job_id)
        found = await self._on_disk(functools.partial(checkpoints.list_checkpoints, verify), job)
        return await self.reports.read(lambda snapshot: snapshot.rated(job.id, found))

    def profile(self, job_id: str, rank: int, seconds: float) -> AsyncIterator[bytes]:
        return profiling.profile(self._cluster, self.reports, self._stored(job_id), rank, seconds)

    def live(self) -> list[Job]:
        """Those that have not ended, in their order in line. Show only `Job.shown`, made in a thread."""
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

    def links(self) -> tuple[MeasuredLink, ...]:
        """What checks have measured, for the planner."""
        return self._store.links()

    async def keep_links(self, job_id: str) -> tuple[list[MeasuredLink], list[str]]:
        """Takes the rates from a check's stored result. Also returns notes on those that are not kept."""
        job, nodes = self._stored(job_id), self._cluster.capacity().nodes
        links, notes = await self._in_thread(links_of_check, job, self.result(job), nodes)
        self._store.keep_links(links)
        stored = self.links()
        if any(link not in stored for link in links):
            notes.append("The rates that a later check has measured stay as they are.")
        return [link for link in links if link in stored], notes

    def forget_links(self, check: str) -> int:
        """`check` is a job's id, or `all`. Returns how many rates were forgotten."""
        count = self._store.forget_links(None if check == "all" else check)
        if not count and check != "all":
            raise InputError(
                f"check: no rate is from {check[:80]!r}. Use an id that `meshwright links` shows, or all."
            )
        return count

    def _stored(self, job_id: str) -> Job:
        if (job := self._store.job(job_id)) is None:
            raise UnknownJob(job_id)
        return job

    def _with_trouble(self, job: Job) -> Job:
        if self.trouble and not job.state.ended:
            return dataclasses.replace(job, reason_code=Reason.STORE_FULL, reason=self.trouble)
        return job

    def _earlier(self, request_id: str, digest: str) -> str | None:
        """The id of the job that this request has made already."""
        if not (request_id and (earlier := self._store.request(request_id))):
            return None
        if earlier[1] != digest:
            raise DuplicateRequest(
                f"request_id: it made job {earlier[0]}, which has another spec or other code."
            )
        return earlier[0]

    def _ended(self, job_id: str, participle: str) -> Job:
        job = self._stored(job_id)
        if not job.state.ended:
            raise Conflict(f"Job {job.id} is {job.state}. Only a job that has ended can be {participle}.")
        if job.id in self._deleting:
            raise Conflict(f"Job {job.id} is being deleted.")
        return job

    def _admit(self, spec_json: str, code: bytes) -> Job:
        document, job_id = admission.parse_object("spec_json", spec_json), f"j{secrets.token_hex(5)}"
        spec = self._storage.with_default_paths(admission.fit(document, self._cluster.capacity()), job_id)
        return self._located(Job(job_id, with_chip(document, spec), spec.document(), "", 0, 0), spec, code)

    def _located(self, job: Job, spec: JobSpec, code: bytes) -> Job:
        """Checks its files, and gives it the real paths of its checkpoints."""
        admission.check_code(spec, code, self._cluster.embedded)
        if spec.script:
            return job
        if self._cluster.embedded:
            look_briefly(spec)
        assert spec.checkpoint.directory is not None
        source = checkpoints.real_directory(start.path) if (start := spec.checkpoint.start_from) else ""
        directory = checkpoints.real_directory(spec.checkpoint.directory)
        return dataclasses.replace(job, directory=directory, source=source)

    def _check_is_free(self, job: Job) -> None:
        for other, directory in self._deleting.items():
            for key, path in (("directory", job.directory), ("start_from.path", job.source)):
                if lies_in(path, directory):
                    raise Conflict(
                        f"checkpoint.{key}: job {other} is being deleted with its checkpoints there."
                    )
        for other, state in self._store.jobs_in(job.directory).items() if job.directory else ():
            if not state.ended:
                raise Conflict(
                    f"checkpoint.directory: job {other} is {state} in {job.directory}. "
                    "Stop that job, or use another directory."
                )

    async def _delete(self, job_id: str, with_checkpoints: bool) -> int:
        job, count = self._ended(job_id, "deleted"), 0
        self._deleting[job.id] = job.directory if with_checkpoints else ""
        try:
            if self._deleting[job.id]:
                if await self._on_disk(checkpoints.owns_checkpoints, job):
                    self._check_is_unused(job)
                # Its claims, even with no checkpoint, are what a live job in the directory counts on from.
                if all(state.ended for state in self._store.jobs_in(job.directory).values()):
                    count = await self._on_disk(checkpoints.delete_checkpoints, job)
            await _in_parts(self._store.delete(job.id))
        finally:
            del self._deleting[job.id]
        return count

    def _check_is_unused(self, job: Job) -> None:
        for other in self._store.jobs_in(job.directory).keys() - {job.id}:
            raise Conflict(
                f"Job {other} also keeps its checkpoints in {job.directory}. "
                "Delete that job first, or this one without --checkpoints."
            )
        for reader in self._store.live_jobs():
            if reader.needs_source and lies_in(reader.source, job.directory):
                raise Conflict(
                    f"Job {reader.id} is {reader.state}, and starts from a checkpoint in {job.directory}. "
                    "Wait until it has saved one of its own, or stop it."
                )

    async def _on_disk(
        self, work: Callable[[Job, list[StoredCheckpoint], bool], _Result], job: Job
    ) -> _Result:
        reported = await self.reports.read(lambda snapshot: snapshot.checkpoints(job.id))
        try:
            return await self._in_thread(work, job, reported, self._cluster.embedded)
        except (CheckpointError, StorageError) as error:
            raise Conflict(str(error)) from None
        except OSError as error:
            raise Conflict(f"checkpoint.directory: cannot use {error.filename}: {error.strerror}.") from None

    async def _in_thread(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _digest(spec_json: str, force: bool, code: bytes) -> str:
    document = admission.parse_object("spec_json", spec_json)
    digest = hashlib.sha256(json.dumps([document, force], sort_keys=True).encode())
    digest.update(code)
    return digest.hexdigest()


async def _in_parts(parts: Iterator[None]) -> None:
    """A call takes several rounds of the event loop, so each part is followed by a pause for whole calls."""
    for _ in parts:
        await asyncio.sleep(_PAUSE_SECONDS)
