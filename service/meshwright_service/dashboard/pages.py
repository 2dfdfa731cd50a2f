"""The pages that are about many jobs, or none."""

import collections
import contextlib
import itertools
import math
import time
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse

from meshwright.spec import InputError
from meshwright_service.dashboard.access import Caller
from meshwright_service.dashboard.differences import differences
from meshwright_service.dashboard.job_files import write_job_file
from meshwright_service.dashboard.rendering import page
from meshwright_service.dashboard.threads import in_rendering_thread, in_yaml_thread, shown_job
from meshwright_service.jobs import Jobs, Principal, UnknownJob, Users
from meshwright_service.jobs.vitals import vitals_of
from meshwright_service.scheduler import Demand
from meshwright_service.store import FIRST_ADMIN, WAITING, Job, Selection, Snapshot, State

MOST_COMPARED = 8
_JOBS_ON_A_PAGE = 50
_QUEUE_IN_THE_LIST = 3
_QUEUE_ON_ITS_PAGE = 200
_FILTERS = {
    "all": tuple(State),
    "running": (State.STARTING, State.RUNNING, State.STOPPING),
    "waiting": (State.PREPARING, *WAITING),
    "succeeded": (State.SUCCEEDED,),
    "failed": (State.FAILED,),
    "stopped": (State.STOPPED,),
}

Position = Annotated[int, Query(ge=0, lt=2**63)]
Words = Annotated[str, Query(max_length=200)]
Ids = Annotated[list[str] | None, Query(max_length=200)]


def add_routes(app: FastAPI, jobs: Jobs, users: Users) -> None:
    @app.get("/")
    async def job_list(
        caller: Caller,
        request: Request,
        q: Words = "",
        state: Literal["all", "running", "waiting", "succeeded", "failed", "stopped"] = "all",
        owner: Words = "",
        tags: Annotated[str, Query(max_length=1400)] = "",
        sweep: Words = "",
        loss_below: Words = "",
        sort: Words = "newest",
        before: Position = 0,
    ) -> Response:
        words = tuple(dict.fromkeys(tags.replace(",", " ").split()))
        selection = Selection(q, _FILTERS[state], owner, words, sweep, _bound(loss_below), sort)
        found, following = await jobs.page(caller, selection, before, _JOBS_ON_A_PAGE)
        live = jobs.live(caller)
        running = {job.id: job for job in live if job.state is State.RUNNING}

        def read(snapshot: Snapshot) -> dict:
            shown, counts = (
                [running[job.id].shown for job in found if job.id in running],
                snapshot.counts(selection),
            )
            return {
                "vitals": {job.id: vitals_of(snapshot, job, time.time()) for job in shown},
                "counts": {name: sum(counts[each] for each in states) for name, states in _FILTERS.items()},
            }

        values = await jobs.read(caller, read) | await _queue(jobs, caller, _QUEUE_IN_THE_LIST)
        # Those who were removed still own their jobs.
        owners = {FIRST_ADMIN, owner, *(job.owner for job in found)}
        owners.update(account.user.name for account in users.list(caller))
        filters = {"q": q, "owner": owner, "tags": tags, "sweep": sweep, "loss_below": loss_below}
        return await page(
            request,
            "jobs.html",
            200,
            jobs=found,
            following=following,
            is_first=not before,
            filters=filters,
            state=state,
            sort=sort,
            owners=sorted(owners - {""}, key=str.casefold),
            most_compared=MOST_COMPARED,
            **values,
        )

    @app.get("/deleted")
    async def deleted(caller: Caller, job: Ids = None) -> Response:
        """Which of these jobs are deleted. The list page asks, to untick jobs that it no longer shows."""
        return JSONResponse(await jobs.read(caller, lambda snapshot: snapshot.missing(job or ())))

    @app.get("/queue")
    async def queue(caller: Caller, request: Request) -> Response:
        values = await _queue(jobs, caller, _QUEUE_ON_ITS_PAGE)
        return await page(request, "queue.html", **values)

    @app.get("/cluster")
    async def cluster(caller: Caller, request: Request) -> Response:
        uses, can_grow = jobs.cluster(caller)
        holders = [job for job in jobs.live(caller) if job.ranks]
        names = await in_rendering_thread(lambda: {job.id: job.shown.name for job in holders})
        held: dict[str, collections.Counter[tuple[str, bool]]] = collections.defaultdict(collections.Counter)
        for job in holders:
            for rank in job.ranks:
                held[rank.node][job.id, bool(rank.chips)] += rank.chips or rank.cpus
        nodes = sorted(
            (use.node for use in uses), key=lambda n: (n.accelerator, n.slice, n.place_in_slice, n.host)
        )
        totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for node in nodes:
            if node.chips:
                totals[f"{node.accelerator} chips"].update(all=node.chips, free=node.free_chips)
            totals["cpu hosts"].update(all=node.cpus, free=node.free_cpus)
        return await page(
            request, "cluster.html", nodes=nodes, held=held, names=names, totals=totals, can_grow=can_grow
        )

    @app.get("/compare")
    async def compare(caller: Caller, request: Request, job: Ids = None) -> Response:
        if not 1 <= len(ids := list(dict.fromkeys(job or ()))) <= MOST_COMPARED:
            raise InputError(f"Choose up to {MOST_COMPARED} jobs in the list, and compare those.")
        found, missing = [], []
        for each in ids:
            try:
                found.append(await shown_job(jobs, caller, each))
            except UnknownJob:
                missing.append(each)
        if not found:
            raise UnknownJob(missing[0])
        differing = await in_rendering_thread(differences, [each.spec for each in found])
        return await page(request, "compare.html", jobs=found, missing=missing, differences=differing)

    @app.get("/submit")
    async def submit(caller: Caller, request: Request, job: Words = "") -> Response:
        """With `job`, the form holds that job's file."""
        source, text = await job_file_of(jobs, caller, job)
        return await page(request, "submit.html", source=source, text=text)

    @app.get("/banner")
    async def banner(request: Request) -> Response:
        """The banner alone, which a page polls if it has no other live part."""
        return await page(request, "base.html")

    @app.get("/sign-in")
    async def sign_in(request: Request) -> Response:
        return await page(request, "sign_in.html", refused=False)


async def job_file_of(jobs: Jobs, caller: Principal, job_id: str) -> tuple[Job | None, str]:
    """The job that a form starts from, if there is one, and its file."""
    if not job_id:
        return None, ""
    source = await shown_job(jobs, caller, job_id)
    return source, await in_yaml_thread(write_job_file, source.requested)


def _bound(text: str) -> float | None:
    if not text.strip():
        return None
    with contextlib.suppress(ValueError):
        if math.isfinite(bound := float(text)):
            return bound
    raise InputError(f"loss_below: expected a number such as 2.5, got {text[:80]!r}.")


async def _queue(jobs: Jobs, caller: Principal, most: int) -> dict:
    waits = await jobs.waits(caller)
    waiting = {job.id: job for job in jobs.live(caller) if job.state in WAITING}
    first = list(itertools.islice((waiting[id] for id in waits if id in waiting), most))
    # A resumed job is listed with its new hosts and priority, although its shown spec is still the old one.
    line = await in_rendering_thread(
        lambda: [(job.shown, Demand.of(job.full_spec), job.priority, waits[job.id]) for job in first]
    )
    return {"line": line, "waiting": len(waiting)}
