"""What a user can do with jobs. Operations change the store alone, and the scheduler does the rest.

They share no lock. Each does its slow work in a thread, and then checks and commits with no `await` between.
"""

import asyncio
import dataclasses
import functools
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TypeVar

from meshwright.events import Evaluated, ExpertLoads, Failed, FailureCode, Notice, Sampled, Scored, Step
from meshwright.hardware.links import MeasuredLink
from meshwright.launch import Assignment
from meshwright.schema.errors import one_of
from meshwright.spec import Document, InputError, JobPlan
from meshwright.spec.tags import MOST_TAGS
from meshwright_service.cluster import Cluster, Node
from meshwright_service.jobs import admission, checkpoints, profiling, resuming
from meshwright_service.jobs.deliveries import wait_for_deliveries
from meshwright_service.jobs.errors import Conflict, PlanFailed, UnknownJob
from meshwright_service.jobs.feed import Feed
from meshwright_service.jobs.intake import Intake, Request, in_parts
from meshwright_service.jobs.links import links_of_check
from meshwright_service.jobs.outlook import Outlook
from meshwright_service.jobs.permissions import Act, Principal, action, check
from meshwright_service.jobs.usage import Usage, usage_of
from meshwright_service.scheduler import (
    Planning,
    Reason,
    Wait,
    free_nodes,
    lies_in,
    mark_avoided,
    request_stop,
)
from meshwright_service.store import (
    SORTS,
    Entry,
    Job,
    Selection,
    Snapshot,
    State,
    Store,
    StoredCheckpoint,
    Update,
)

_Result = TypeVar("_Result")
_TRACEBACK_LINES = 12
_MOST_DAYS = 36_500


@dataclass(frozen=True)
class NodeUse:
    node: Node
    job_ids: list[str]


class Jobs:
    def __init__(self, store: Store, cluster: Cluster, intake: Intake) -> None:
        self._store, self._cluster, self._intake, self._in_thread = store, cluster, intake, intake.in_thread
        self._feed, self._outlook = Feed(store), Outlook(store, cluster)
        self.planning = Planning(cluster)

    @property
    def trouble(self) -> str:
        """What is wrong with the service itself, or nothing."""
        return self._store.trouble

    async def submit(
        self, caller: Principal, spec_json: str, request_id: str = "", code: bytes = b"", force: bool = False
    ) -> Job:
        check(caller, Act.SUBMIT)
        intake = self._intake

        def parse() -> tuple[Document, Request]:
            document = admission.parse_object("spec_json", spec_json)
            return document, Request.of(caller, request_id, [document, force], code)

        document, request = await self._in_thread(parse)
        if earlier := intake.earlier(request):
            return await self.get(caller, earlier)
        job = await self._in_thread(lambda: intake.admit(caller, document, admission.files_in(code)))

        def create() -> None:
            intake.check_directory(caller, job)
            record = action(caller, Act.SUBMIT, job.id, job.name)
            self._store.create(
                intake.first_update(job, force, time.time()), request.id, request.digest, record
            )

        return await self.get(caller, await intake.with_code(job.id, code, request, create))

    async def check(self, caller: Principal, spec_json: str) -> list[Job]:
        """Refuses what `submit` would refuse. Returns the jobs that this one would displace."""
        check(caller, Act.SUBMIT)
        document = await self._in_thread(admission.parse_object, "spec_json", spec_json)
        job = await self._in_thread(self._intake.admit, caller, document, None)
        self._intake.check_directory(caller, job)
        return await self._outlook.displaced_by(job)

    async def displaced_by(self, caller: Principal, job: Job) -> list[Job]:
        """The jobs that one which was just submitted would displace, if it were prepared now."""
        check(caller, Act.LOOK)
        return await self._outlook.displaced_by(job) if job.state is State.PREPARING else []

    async def plan(
        self,
        caller: Principal,
        spec_json: str,
        code: bytes = b"",
        compile: bool = False,
        checks_data: bool = False,
    ) -> JobPlan:
        """With `checks_data`, the worker that plans also looks for the data's files."""
        check(caller, Act.PLAN)
        links = self._store.links()

        def assign() -> Assignment:
            spec = admission.suppose(admission.parse_object("spec_json", spec_json), self._cluster.capacity())
            self._intake.check_secrets(caller.name, spec)
            self._intake.check_paths(caller.name, spec)
            admission.check_code(spec, admission.files_in(code), self._cluster.embedded)
            return Assignment("plan", spec.document(), compile=compile, checks_data=checks_data, links=links)

        outcome = await self.planning.plan(await self._in_thread(assign), code)
        if not isinstance(outcome, Failed):
            return JobPlan.model_validate(outcome.plan)
        if outcome.code == FailureCode.BAD_INPUT:
            raise InputError(outcome.message)
        raise PlanFailed("\n".join([outcome.message, *outcome.traceback.splitlines()[-_TRACEBACK_LINES:]]))

    def stop(
        self, caller: Principal, job_id: str, now: bool = False, why: tuple[str, str] = ("", "")
    ) -> None:
        """`why` is the code and the sentence that the job shows once it has stopped."""
        job = self._allowed(caller, Act.STOP, job_id)
        if job.state.ended:
            return
        update = Update(job, time.time())
        if caller.name != job.owner and not why[0]:
            update.add(Notice(f"{caller.name} has stopped the job."))
        request_stop(update, now, *why)
        record = action(caller, Act.STOP, job.id, "without a checkpoint" if now else why[1])
        self._store.save(update, is_vital=True, action=record)

    async def resume(
        self, caller: Principal, job_id: str, step: int | None, overrides_json: str, force: bool = False
    ) -> tuple[Job, list[str]]:
        """Also returns notes on what the overrides change."""
        self._allowed(caller, Act.RESUME, job_id)
        job, capacity, intake = self._ended(job_id, "resumed"), self._cluster.capacity(), self._intake
        changed = await self._in_thread(resuming.Changed.of, job, step, overrides_json, capacity)
        await self._in_thread(intake.check_limits, caller, job.owner, changed.spec)
        first_step = await self._on_disk(job, checkpoints.starting_step, step)
        links = self._store.links()

        def locate() -> tuple[Job, list[str]]:
            resumed, spec, notes = changed.resumed(first_step, step, force, intake.storage, links)
            return intake.located(resumed, spec, admission.files_in(self._store.code(job.id))), notes

        resumed, notes = await self._in_thread(locate)
        if self._ended(job_id, "resumed").gangs != job.gangs:
            raise Conflict(f"Job {job.id} was resumed by another call meanwhile. Try again.")
        intake.check_directory(caller, resumed, before=job.directory)
        detail = f"{'' if step is None else f'from step {step}'} {', '.join(changed.keys)}".strip()
        record = action(caller, Act.RESUME, job.id, detail)
        self._store.save(resuming.begin(resumed, notes, time.time()), action=record)
        return await self.get(caller, job.id), notes

    async def delete(self, caller: Principal, job_id: str, with_checkpoints: bool) -> int:
        """Returns how many checkpoints went with the job. A caller that leaves does not break it off."""
        self._allowed(caller, Act.DELETE, job_id)
        return await asyncio.shield(self._delete(caller, job_id, with_checkpoints))

    async def read(self, caller: Principal, work: Callable[[Snapshot], _Result]) -> _Result:
        """Runs a long read of the store, in the thread of its reports."""
        check(caller, Act.LOOK)
        return await self._store.reports.read(work)

    async def get(self, caller: Principal, job_id: str) -> Job:
        job = self._allowed(caller, Act.LOOK, job_id)
        # Not in one of the intake's threads, all of which may be waiting for a disk.
        return self._with_trouble(await asyncio.to_thread(lambda: job.shown))

    async def page(
        self, caller: Principal, selection: Selection, position: int | None, limit: int
    ) -> tuple[list[Job], int | None]:
        if selection.sort not in SORTS:
            raise InputError(f"sort: expected {one_of(SORTS)}, got {selection.sort[:80]!r}.")
        if len(selection.tags) > MOST_TAGS:
            raise InputError(f"tags: a job has at most {MOST_TAGS}, so give no more.")
        jobs, following = await self.read(caller, lambda snapshot: snapshot.page(selection, position, limit))
        return list(map(self._with_trouble, jobs)), following

    async def waits(self, caller: Principal) -> dict[str, Wait]:
        """What holds each waiting job, by its id and in the order of the line."""
        check(caller, Act.LOOK)
        return await self._outlook.waits()

    async def usage(self, caller: Principal, days: float) -> Usage:
        if not 0 < days <= _MOST_DAYS:
            raise InputError(f"days: expected above 0 and up to {_MOST_DAYS:,}, got {days:g}.")
        now = time.time()
        since = max(now - days * 86_400, 0)
        return await self.read(caller, lambda snapshot: usage_of(snapshot.holdings(since), since, now))

    def result(self, caller: Principal, job: Job) -> str | None:
        """The JSON of what a script returned, once it has succeeded."""
        check(caller, Act.LOOK)
        return self._store.result(job.id) if job.state is State.SUCCEEDED else None

    def history(
        self, caller: Principal, job_id: str, cursor: int, follow: bool, output: bool = False
    ) -> AsyncIterator[Entry]:
        check(caller, Act.LOOK)
        return self._feed.entries(
            functools.partial(self._store.history, output=output), job_id, cursor, follow
        )

    def logs(self, caller: Principal, job_id: str, cursor: int, follow: bool) -> AsyncIterator[Entry]:
        check(caller, Act.LOOK)
        return self._feed.entries(self._store.logs, job_id, cursor, follow)

    def metrics(self, caller: Principal, job_id: str, after_step: int, limit: int) -> list[Step]:
        return self._store.metrics(self._allowed(caller, Act.LOOK, job_id).id, after_step, limit)

    async def initial_evaluation(self, caller: Principal, job_id: str) -> Evaluated | None:
        job = self._stored(job_id)
        return await self.read(caller, lambda snapshot: snapshot.initial_evaluation(job.id))

    async def samples(self, caller: Principal, job_id: str, first_step: int, limit: int) -> list[Sampled]:
        job = self._stored(job_id)
        return await self.read(caller, lambda snapshot: snapshot.samples(job.id, first_step, limit))

    async def scored(self, caller: Principal, job_id: str, first_step: int, limit: int) -> list[Scored]:
        job = self._stored(job_id)
        return await self.read(caller, lambda snapshot: snapshot.scored(job.id, first_step, limit))

    async def expert_loads(self, caller: Principal, job_id: str) -> ExpertLoads | None:
        job = self._stored(job_id)
        return await self.read(caller, lambda snapshot: snapshot.expert_loads(job.id))

    async def checkpoints(
        self, caller: Principal, job_id: str, verify: bool = False
    ) -> list[StoredCheckpoint]:
        """With `verify`, every file is read and checked."""
        job = self._allowed(caller, Act.LOOK, job_id)
        found = await self._on_disk(job, checkpoints.list_checkpoints, verify)
        return await self.read(caller, lambda snapshot: snapshot.rated(job.id, found))

    async def profile(
        self, caller: Principal, job_id: str, rank: int, seconds: float
    ) -> AsyncIterator[bytes]:
        job = self._allowed(caller, Act.PROFILE, job_id)
        profiling.check_request(job, rank, seconds)
        self._store.save(is_vital=True, action=action(caller, Act.PROFILE, job.id, f"rank {rank}"))
        async for piece in profiling.profile(self._cluster, self._store.reports, job, rank, seconds):
            yield piece

    def live(self, caller: Principal) -> list[Job]:
        """Those that have not ended, oldest first. Show only `Job.shown`, made in a thread."""
        check(caller, Act.LOOK)
        return self._store.live_jobs()

    def cluster(self, caller: Principal) -> tuple[list[NodeUse], bool]:
        """The nodes, and whether more can join."""
        capacity, live = self._cluster.capacity(), self.live(caller)
        holders: dict[str, list[str]] = {}
        for job in live:
            for node_id in {rank.node for rank in job.ranks}:
                holders.setdefault(node_id, []).append(job.id)
        marked = mark_avoided(capacity.nodes, self._store, time.time())
        nodes = free_nodes(marked, [rank for job in live for rank in job.ranks])
        return [NodeUse(node, holders.get(node.id, [])) for node in nodes], capacity.can_grow

    def links(self, caller: Principal) -> tuple[MeasuredLink, ...]:
        """What checks have measured, for the planner."""
        check(caller, Act.LOOK)
        return self._store.links()

    async def keep_links(self, caller: Principal, job_id: str) -> tuple[list[MeasuredLink], list[str]]:
        """Takes the rates from a check's stored result. Also returns notes on those that are not kept."""
        check(caller, Act.KEEP_LINKS)
        job, nodes = self._stored(job_id), self._cluster.capacity().nodes
        links, notes = await self._in_thread(links_of_check, job, self.result(caller, job), nodes)
        self._store.keep_links(links, action(caller, Act.KEEP_LINKS, job.id))
        stored = self._store.links()
        if any(link not in stored for link in links):
            notes.append("The rates that a later check has measured stay as they are.")
        return [link for link in links if link in stored], notes

    def forget_links(self, caller: Principal, job_id: str) -> int:
        """`job_id` is that of a check, or `all`. Returns how many rates were forgotten."""
        check(caller, Act.FORGET_LINKS)
        if job_id != "all" and all(link.check != job_id for link in self._store.links()):
            raise InputError(
                f"check: no rate is from {job_id[:80]!r}. Use an id that `meshwright links` shows, or all."
            )
        record = action(caller, Act.FORGET_LINKS, job_id)
        return self._store.forget_links(None if job_id == "all" else job_id, record)

    def _allowed(self, caller: Principal, act: Act, job_id: str) -> Job:
        job = self._stored(job_id)
        check(caller, act, job.owner)
        return job

    def _stored(self, job_id: str) -> Job:
        if (job := self._store.job(job_id)) is None:
            raise UnknownJob(job_id)
        return job

    def _with_trouble(self, job: Job) -> Job:
        if self.trouble and not job.state.ended:
            return dataclasses.replace(job, reason_code=Reason.STORE_FULL, reason=self.trouble)
        return job

    def _ended(self, job_id: str, participle: str) -> Job:
        job = self._stored(job_id)
        if not job.state.ended:
            raise Conflict(f"Job {job.id} is {job.state}. Only a job that has ended can be {participle}.")
        if job.id in self._intake.deleting:
            raise Conflict(f"Job {job.id} is being deleted.")
        return job

    async def _delete(self, caller: Principal, job_id: str, with_checkpoints: bool) -> int:
        job, count, deleting = self._ended(job_id, "deleted"), 0, self._intake.deleting
        deleting[job.id] = job.directory if with_checkpoints else ""
        try:
            await wait_for_deliveries(self._store, job.id)
            if deleting[job.id]:
                if await self._on_disk(job, checkpoints.owns_checkpoints):
                    self._check_is_unused(job)
                # Its claims, even with no checkpoint, are what a live job in the directory counts on from.
                if all(state.ended for state in self._store.jobs_in(job.directory).values()):
                    count = await self._on_disk(job, checkpoints.delete_checkpoints)
            detail = f"{job.name}, with {count} checkpoints" if count else job.name
            await in_parts(self._store.delete(job.id, action(caller, Act.DELETE, job.id, detail)))
            if count:
                self._store.release_directory(job.directory)
        finally:
            del deleting[job.id]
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

    async def _on_disk(self, job: Job, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Runs one of `checkpoints.ON_DISK`, with the job's files as its last argument."""
        reported = await self._store.reports.read(lambda snapshot: snapshot.checkpoints(job.id))
        files = checkpoints.JobFiles.of(job, reported, self._cluster.embedded)
        await self._in_thread(self._intake.check_is_outside_home, job)
        return await self._in_thread(self._intake.on_disk, function, *arguments, files)
