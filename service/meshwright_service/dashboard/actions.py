"""What the forms for a job do. Each takes its fields as a JSON object of texts."""

import asyncio
import secrets
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from meshwright.spec import InputError
from meshwright_service.dashboard.access import ACTIONS, Caller
from meshwright_service.dashboard.forms import fields_of, go_to, number_in
from meshwright_service.dashboard.job_files import read_job_file
from meshwright_service.dashboard.rendering import fragment
from meshwright_service.dashboard.resume_form import overrides_json
from meshwright_service.dashboard.threads import in_yaml_thread, shown_job
from meshwright_service.jobs import Jobs, Users


def add_routes(app: FastAPI, jobs: Jobs, users: Users) -> None:
    @app.post(f"{ACTIONS}plan")
    async def plan(caller: Caller, request: Request) -> Response:
        fields = await fields_of(request)
        spec_json, is_script = await in_yaml_thread(read_job_file, fields.get("job", ""))
        displaced = await jobs.check(caller, spec_json)
        found = None
        if not is_script:
            found = await _unless_abandoned(request, jobs.plan(caller, spec_json, checks_data=True))
        # Sending this plan's form twice makes one job.
        html = await fragment(
            "planned.html",
            plan=found,
            displaced=displaced,
            is_team=users.are_several,
            request_id=secrets.token_hex(16),
        )
        return JSONResponse({"html": html})

    @app.post(f"{ACTIONS}submit")
    async def submit(caller: Caller, request: Request) -> Response:
        fields = await fields_of(request)
        spec_json, _ = await in_yaml_thread(read_job_file, fields.get("job", ""))
        job = await jobs.submit(caller, spec_json, fields.get("request_id", ""), force="force" in fields)
        return go_to(f"/jobs/{job.id}")

    @app.post(ACTIONS + "stop/{job_id}")
    async def stop(caller: Caller, job_id: str, request: Request) -> Response:
        jobs.stop(caller, job_id, now="now" in await fields_of(request))
        return JSONResponse({})

    @app.post(ACTIONS + "resume/{job_id}")
    async def resume(caller: Caller, job_id: str, request: Request) -> Response:
        fields = await fields_of(request)
        overrides = await in_yaml_thread(overrides_json, fields, await shown_job(jobs, caller, job_id))
        step = number_in(fields, "other_step" if "other_step" in fields else "step")
        job, notes = await jobs.resume(caller, job_id, step, overrides, "force" in fields)
        return go_to(f"/jobs/{job.id}", notes)


async def _unless_abandoned(request: Request, work: Any) -> Any:
    """Cancels `work` if the browser leaves. Otherwise the plan would hold a worker and delay other plans."""
    task, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise InputError("The page was left.")
        return task.result()
    finally:
        task.cancel()
        leaving.cancel()
