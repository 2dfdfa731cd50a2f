"""What the dashboard's forms do. Each takes its fields as a JSON object of texts."""

import asyncio
import secrets
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from meshwright.events.texts import encodable
from meshwright.spec import InputError
from meshwright.spec.documents import MOST_BYTES
from meshwright_service.dashboard.access import ACTIONS, Caller, read_body
from meshwright_service.dashboard.job_files import TOO_LARGE, read_job_file
from meshwright_service.dashboard.rendering import fragment
from meshwright_service.dashboard.resume_form import number_in, overrides_json
from meshwright_service.dashboard.threads import in_rendering_thread, in_yaml_thread, shown_job
from meshwright_service.jobs import Jobs
from meshwright_service.store import Job


def add_routes(app: FastAPI, jobs: Jobs) -> None:
    @app.post(f"{ACTIONS}plan")
    async def plan(caller: Caller, request: Request) -> Response:
        fields = await _fields(request)
        spec_json, is_script = await in_yaml_thread(read_job_file, fields.get("job", ""))
        await jobs.check(caller, spec_json)
        found = None
        if not is_script:
            found = await _unless_abandoned(request, jobs.plan(caller, spec_json, checks_data=True))
        # Sending this plan's form twice makes one job.
        html = await fragment("planned.html", plan=found, request_id=secrets.token_hex(16))
        return JSONResponse({"html": html})

    @app.post(f"{ACTIONS}submit")
    async def submit(caller: Caller, request: Request) -> Response:
        fields = await _fields(request)
        spec_json, _ = await in_yaml_thread(read_job_file, fields.get("job", ""))
        return _show(
            await jobs.submit(caller, spec_json, fields.get("request_id", ""), force="force" in fields)
        )

    @app.post(ACTIONS + "stop/{job_id}")
    async def stop(caller: Caller, job_id: str, request: Request) -> Response:
        jobs.stop(caller, job_id, now="now" in await _fields(request))
        return JSONResponse({})

    @app.post(ACTIONS + "resume/{job_id}")
    async def resume(caller: Caller, job_id: str, request: Request) -> Response:
        fields = await _fields(request)
        overrides = await in_yaml_thread(overrides_json, fields, await shown_job(jobs, caller, job_id))
        step = number_in(fields, "other_step" if "other_step" in fields else "step")
        job, notes = await jobs.resume(caller, job_id, step, overrides, "force" in fields)
        return _show(job, notes)


def _show(job: Job, notes: list[str] | None = None) -> Response:
    return JSONResponse({"location": f"/jobs/{job.id}", "notes": [encodable(note) for note in notes or ()]})


async def _fields(request: Request) -> dict[str, str]:
    """The form's fields that are filled in."""
    if (body := await read_body(request, 2 * MOST_BYTES)) is None:
        raise InputError(TOO_LARGE)
    return await in_rendering_thread(_parse_fields, body)


def _parse_fields(body: bytes) -> dict[str, str]:
    try:
        return {name: text for name, text in orjson.loads(body or "{}").items() if text.strip()}
    except (ValueError, AttributeError):
        raise InputError("Expected a JSON object of texts.") from None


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
