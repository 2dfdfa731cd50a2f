"""The pages that are about many jobs, or none."""

import collections
import time
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Response

from meshwright.spec import InputError
from meshwright_service.dashboard.differences import differences
from meshwright_service.dashboard.rendering import page
from meshwright_service.jobs import Jobs
from meshwright_service.jobs.vitals import vitals_of
from meshwright_service.scheduler import Demand
from meshwright_service.store import Job, Snapshot, State

MOST_COMPARED = 8
_JOBS_ON_A_PAGE = 50
_QUEUE_IN_THE_LIST = 3
_QUEUE_ON_ITS_PAGE = 200
_WAITING = (State.QUEUED, State.RESTARTING)
_FILTERS = {
    "all": tuple(State),
    "running": (State.STARTING, State.RUNNING, State.STOPPING),
    "waiting": (State.PREPARING, *_WAITING),
    "succeeded": (State.SUCCEEDED,),
    "failed": (State.FAILED,),
    "stopped": (State.STOPPED,),
}

Position = Annotated[int, Query(ge=0, lt=2**63)]
Words = Annotated[str, Query(max_length=200)]


def add_routes(app: FastAPI, jobs: Jobs) -> None:
    @app.get("/")
    async def job_list(
        q: Words = "",
        state: Literal["all", "running", "waiting", "succeeded", "failed", "stopped"] = "all",
        before: Position = 0,
    ) -> Response:
        live = jobs.live()
        running = {job.id: job for job in live if job.state is State.RUNNING}

        def read(snapshot: Snapshot) -> dict:
            found, older = snapshot.page(before, _JOBS_ON_A_PAGE, q, _FILTERS[state])
            shown, counts = [running[job.id] for job in found if job.id in running], snapshot.counts()
            return {
                "jobs": found,
                "older": older,
                "vitals": {job.id: vitals_of(snapshot, job, time.time()) for job in shown},
                "counts": {name: sum(counts[each] for each in states) for name, states in _FILTERS.items()},
            }

        values = await jobs.reports.read(read) | _queue(live, _QUEUE_IN_THE_LIST)
        return page("jobs.html", q=q, state=state, is_first=not before, **values)

    @app.get("/queue")
    async def queue() -> Response:
        return page("queue.html", **_queue(jobs.live(), _QUEUE_ON_ITS_PAGE))

    @app.get("/cluster")
    async def cluster() -> Response:
        uses, can_grow = jobs.cluster()
        names: dict[str, str] = {}
        held: dict[str, collections.Counter[tuple[str, bool]]] = collections.defaultdict(collections.Counter)
        for job in jobs.live():
            for rank in job.ranks:
                names[job.id] = job.name
                held[rank.node][job.id, bool(rank.chips)] += rank.chips or rank.cpus
        nodes = sorted(
            (use.node for use in uses), key=lambda n: (n.accelerator, n.slice, n.place_in_slice, n.host)
        )
        totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for node in nodes:
            if node.chips:
                totals[f"{node.accelerator} chips"].update(all=node.chips, free=node.free_chips)
            totals["cpu hosts"].update(all=node.cpus, free=node.free_cpus)
        return page("cluster.html", nodes=nodes, held=held, names=names, totals=totals, can_grow=can_grow)

    @app.get("/compare")
    async def compare(job: Annotated[list[str] | None, Query()] = None) -> Response:
        if not 1 <= len(ids := list(dict.fromkeys(job or ()))) <= MOST_COMPARED:
            raise InputError(f"Choose up to {MOST_COMPARED} jobs in the list, and compare those.")
        found = [jobs.get(each) for each in ids]
        return page("compare.html", jobs=found, differences=differences([each.spec for each in found]))

    @app.get("/submit")
    async def submit() -> Response:
        return page("submit.html")

    @app.get("/sign-in")
    async def sign_in() -> Response:
        return page("sign_in.html", refused=False)


def _queue(live: list[Job], most: int) -> dict:
    waiting = [job for job in live if job.state in _WAITING]
    line = [(job, Demand.of(job.recovery.full_spec or job.spec)) for job in waiting[:most]]
    return {"line": line, "waiting": len(waiting)}
