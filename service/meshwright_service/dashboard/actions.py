"""What the dashboard's forms do. Each takes its fields as a JSON object of texts."""

import asyncio
import json
import secrets
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from meshwright.spec import InputError, parse_override
from meshwright.spec.documents import MOST_BYTES, parse_document
from meshwright_service.dashboard.access import ACTIONS, read_body
from meshwright_service.dashboard.rendering import fragment
from meshwright_service.jobs import Jobs
from meshwright_service.store import Job

_AXES = ("data", "fsdp", "tensor")
_HARDWARE = ("resources.hosts", "resources.devices_per_host", "resources.slices")
_MOST_OVERRIDES = 100


def add_routes(app: FastAPI, jobs: Jobs) -> None:
    @app.post(f"{ACTIONS}plan")
    async def plan(request: Request) -> Response:
        document = await _job_file(await _fields(request))
        spec_json, found = json.dumps(document), None
        jobs.check(spec_json)
        if "script" not in document:
            found = await _unless_abandoned(request, jobs.plan(spec_json))
        # Sending this plan's form twice makes one job.
        return JSONResponse({"html": fragment("planned.html", plan=found, request_id=secrets.token_hex(16))})

    @app.post(f"{ACTIONS}submit")
    async def submit(request: Request) -> Response:
        fields = await _fields(request)
        spec_json = json.dumps(await _job_file(fields))
        return _show(await jobs.submit(spec_json, fields.get("request_id", ""), force="force" in fields))

    @app.post(ACTIONS + "stop/{job_id}")
    async def stop(job_id: str, request: Request) -> Response:
        jobs.stop(job_id, now="now" in await _fields(request))
        return JSONResponse({})

    @app.post(ACTIONS + "resume/{job_id}")
    async def resume(job_id: str, request: Request) -> Response:
        fields = await _fields(request)
        overrides = await asyncio.to_thread(_overrides, fields, jobs.get(job_id))
        job, notes = await jobs.resume(
            job_id, _number(fields, "step"), json.dumps(overrides), "force" in fields
        )
        return _show(job, notes)


def _show(job: Job, notes: list[str] | None = None) -> Response:
    return JSONResponse({"location": f"/jobs/{job.id}", "notes": notes or []})


async def _fields(request: Request) -> dict[str, str]:
    """Only those that are filled in."""
    if (body := await read_body(request, 2 * MOST_BYTES)) is None:
        raise InputError(f"A job file may have at most {MOST_BYTES // 1024} KiB.")
    try:
        return {name: text for name, text in orjson.loads(body or "{}").items() if text.strip()}
    except (ValueError, AttributeError):
        raise InputError("Expected a JSON object of texts.") from None


async def _job_file(fields: dict[str, str]) -> dict[str, Any]:
    text = fields.get("job", "").removeprefix("\N{BYTE ORDER MARK}")
    if len(text.encode()) > MOST_BYTES:
        raise InputError(f"A job file may have at most {MOST_BYTES // 1024} KiB.")
    document = await asyncio.to_thread(parse_document, text, "The job")
    if document.get("code") is not None:
        raise InputError("code: a page cannot send a folder. Use `meshwright submit` for this job.")
    return document


async def _unless_abandoned(request: Request, work: Any) -> Any:
    """A plan that nobody waits for would keep its worker, and its turn."""
    task, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise InputError("The page was left.")
        return task.result()
    finally:
        task.cancel()
        leaving.cancel()


def _overrides(fields: dict[str, str], job: Job) -> dict[str, Any]:
    overrides: dict[str, Any] = {
        key: number for key in (*_HARDWARE, "training.steps") if (number := _number(fields, key)) is not None
    }
    if "training.epochs" in fields:
        overrides["training.epochs"] = fields["training.epochs"][:30]
    if mesh := {axis: size for axis in _AXES if (size := _number(fields, axis)) is not None}:
        overrides["parallelism.mesh"] = job.mesh | mesh
    elif (job.requested.get("parallelism") or {}).get("mesh") and _changes_hardware(overrides, job):
        overrides["parallelism.mesh"] = None
    if len(lines := [line for line in fields.get("more", "").splitlines() if line.strip()]) > _MOST_OVERRIDES:
        raise InputError(f"Other changes: expected at most {_MOST_OVERRIDES} lines.")
    return overrides | dict(map(parse_override, lines))


def _changes_hardware(overrides: dict[str, Any], job: Job) -> bool:
    before = (job.recovery.full_spec or job.spec)["resources"]
    return any(overrides[key] != before[key.partition(".")[2]] for key in _HARDWARE if key in overrides)


def _number(fields: dict[str, str], name: str) -> int | None:
    try:
        return int(fields[name][:30]) if name in fields else None
    except ValueError:
        raise InputError(f"{name}: expected a whole number, got {fields[name][:30]!r}.") from None
