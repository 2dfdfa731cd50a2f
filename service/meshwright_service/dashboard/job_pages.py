"""One job's pages."""

import time
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response

from meshwright_service.dashboard.access import Caller
from meshwright_service.dashboard.differences import flattened
from meshwright_service.dashboard.evaluations import answers_of, figures_of, scored_answers_of
from meshwright_service.dashboard.job_files import write_job_file
from meshwright_service.dashboard.mesh_picture import picture
from meshwright_service.dashboard.pages import Position, Words
from meshwright_service.dashboard.rendering import page
from meshwright_service.dashboard.resume_form import offered_axes
from meshwright_service.dashboard.threads import in_rendering_thread, in_yaml_thread, shown_job
from meshwright_service.jobs import Conflict, Jobs, Principal
from meshwright_service.jobs.vitals import Vitals, vitals_of
from meshwright_service.scheduler import seconds_left
from meshwright_service.store import WAITING, Job, State

_LINES_ON_A_PAGE = 300
_Step = Annotated[int | None, Query(ge=0)]


def add_routes(app: FastAPI, jobs: Jobs) -> None:
    async def vitals(caller: Principal, job: Job) -> Vitals:
        return await jobs.read(caller, lambda snapshot: vitals_of(snapshot, job, time.time()))

    async def tab(caller: Principal, request: Request, template: str, job: Job, **values: object) -> Response:
        """Adds what the summary above every tab needs."""
        wait = (await jobs.waits(caller)).get(job.id) if job.state in WAITING else None
        allowed = max(seconds_left(job, time.time()), 0)
        return await page(request, template, 200, job=job, wait=wait, seconds_allowed=allowed, **values)

    @app.get("/jobs/{job_id}")
    async def overview(
        caller: Caller, request: Request, job_id: str, answers: _Step = None, scored: _Step = None
    ) -> Response:
        job = await shown_job(jobs, caller, job_id)
        result = None
        if job.state is State.SUCCEEDED:
            result = await jobs.read(caller, lambda snapshot: snapshot.result(job.id))
        evaluations = await jobs.read(
            caller,
            lambda snapshot: {
                "figures": figures_of(snapshot, job),
                "best_checkpoint": snapshot.best_checkpoint(job.id),
                "answers": answers_of(snapshot, job, answers),
                "scored": scored_answers_of(snapshot, job, scored),
            },
        )
        values = {"result": result, "vitals": await vitals(caller, job), "asked": answers}
        return await tab(caller, request, "job/overview.html", job, **values, **evaluations)

    @app.get("/jobs/{job_id}/time")
    async def timeline(caller: Caller, request: Request, job_id: str) -> Response:
        job = await shown_job(jobs, caller, job_id)
        return await tab(caller, request, "job/time.html", job, vitals=await vitals(caller, job))

    @app.get("/jobs/{job_id}/logs")
    async def logs(
        caller: Caller,
        request: Request,
        job_id: str,
        q: Words = "",
        rank: Annotated[str, Query(pattern=r"^[0-9]{0,8}$")] = "",
        before: Position = 0,
    ) -> Response:
        job, only = await shown_job(jobs, caller, job_id), int(rank) if rank else None
        lines, attempts = await jobs.read(
            caller,
            lambda snapshot: (
                snapshot.log(job.id, only, q, before, _LINES_ON_A_PAGE + 1),
                snapshot.attempts(job.id),
            ),
        )
        return await tab(
            caller,
            request,
            "job/logs.html",
            job,
            lines=lines[-_LINES_ON_A_PAGE:],
            has_older=len(lines) > _LINES_ON_A_PAGE,
            is_last=not before,
            ranks=max((attempt.hosts for attempt in attempts), default=1),
            rank=only,
            q=q,
        )

    @app.get("/jobs/{job_id}/data")
    async def data(caller: Caller, request: Request, job_id: str) -> Response:
        job = await shown_job(jobs, caller, job_id)
        described = await jobs.read(caller, lambda snapshot: snapshot.description(job.id))
        return await tab(caller, request, "job/data.html", job, data=described)

    @app.get("/jobs/{job_id}/mesh")
    async def mesh(caller: Caller, request: Request, job_id: str, array: str = "") -> Response:
        job = await shown_job(jobs, caller, job_id)
        drawn = await jobs.read(
            caller, lambda snapshot: picture(job, snapshot.placement(job.id), snapshot.paces(job.id), array)
        )
        last = await jobs.read(caller, lambda snapshot: snapshot.steps(job.id, job.logged_step - 1, 1))
        return await tab(
            caller, request, "job/mesh.html", job, picture=drawn, measured=last and last[0].memory_bytes
        )

    @app.get("/jobs/{job_id}/checkpoints")
    async def checkpoints(caller: Caller, request: Request, job_id: str) -> Response:
        try:
            found, problem = await jobs.checkpoints(caller, job_id), None
        except Conflict as error:
            found, problem = [], str(error)
        attempts = await jobs.read(caller, lambda snapshot: snapshot.attempts(job_id))
        job = await shown_job(jobs, caller, job_id)
        return await tab(
            caller,
            request,
            "job/checkpoints.html",
            job,
            axes=offered_axes(job),
            checkpoints=found,
            problem=problem,
            attempts=attempts,
        )

    @app.get("/jobs/{job_id}/spec")
    async def spec(caller: Caller, request: Request, job_id: str) -> Response:
        job = await shown_job(jobs, caller, job_id)
        keys, given = await in_rendering_thread(
            lambda: (list(flattened(job.spec)), dict(flattened(job.requested)))
        )
        return await tab(caller, request, "job/spec.html", job, keys=keys, given=given)

    @app.get("/jobs/{job_id}/job.yaml")
    async def job_file(caller: Caller, job_id: str) -> Response:
        job = await shown_job(jobs, caller, job_id)
        headers = {"Content-Disposition": f'attachment; filename="{job.id}.yaml"'}
        return Response(await in_yaml_thread(write_job_file, job.requested), 200, headers, "application/yaml")
