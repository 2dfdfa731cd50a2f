"""The pages of sweeps, and what their forms do."""

import json
import secrets

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from meshwright.spec import Document
from meshwright.spec.credentials import without_credentials
from meshwright_service.dashboard.access import ACTIONS, Caller
from meshwright_service.dashboard.forms import fields_of, go_to
from meshwright_service.dashboard.job_files import read_job_file
from meshwright_service.dashboard.pages import MOST_COMPARED, Position, Words, job_file_of
from meshwright_service.dashboard.rendering import fragment, page
from meshwright_service.dashboard.sweep_form import MOST_KEYS, runs_in
from meshwright_service.dashboard.sweep_plots import plots_of
from meshwright_service.dashboard.threads import in_rendering_thread, in_yaml_thread
from meshwright_service.jobs import Act, Jobs, Sweeps
from meshwright_service.jobs.permissions import check

_SWEEPS_ON_A_PAGE = 20
_RUNS_ON_A_PAGE = 200
_RUNS_IN_A_PREVIEW = 50


def add_routes(app: FastAPI, jobs: Jobs, sweeps: Sweeps) -> None:
    @app.get("/sweeps")
    async def sweep_list(caller: Caller, request: Request, before: Position = 0) -> Response:
        rankings, older = await sweeps.page(caller, before, _SWEEPS_ON_A_PAGE)
        return await page(request, "sweep/list.html", rankings=rankings, older=older, is_first=not before)

    @app.get("/sweeps/new")
    async def new_sweep(caller: Caller, request: Request, job: Words = "") -> Response:
        """With `job`, the form holds that job's file."""
        source, text = await job_file_of(jobs, caller, job)
        return await page(request, "sweep/new.html", source=source, text=text, most_keys=MOST_KEYS)

    @app.get("/sweeps/{sweep_id}")
    async def sweep(caller: Caller, request: Request, sweep_id: str) -> Response:
        ranking = await sweeps.get(caller, sweep_id)
        return await page(
            request,
            "sweep/ranking.html",
            ranking=ranking,
            plots=await in_rendering_thread(plots_of, ranking),
            most_runs=_RUNS_ON_A_PAGE,
            most_compared=MOST_COMPARED,
        )

    @app.post(f"{ACTIONS}preview-sweep")
    async def preview(caller: Caller, request: Request) -> Response:
        check(caller, Act.SUBMIT)
        _, runs = await in_yaml_thread(_read, await fields_of(request))
        shown = await in_rendering_thread(without_credentials, runs[:_RUNS_IN_A_PREVIEW])
        # Sending this preview's form twice makes one sweep.
        html = await fragment(
            "sweep/preview.html", runs=shown, size=len(runs), request_id=secrets.token_hex(16)
        )
        return JSONResponse({"html": html})

    @app.post(f"{ACTIONS}start-sweep")
    async def start(caller: Caller, request: Request) -> Response:
        fields = await fields_of(request)
        spec_json, runs = await in_yaml_thread(_read, fields)
        runs_json = await in_yaml_thread(lambda: [json.dumps(run) for run in runs])
        made = await sweeps.submit(
            caller, spec_json, runs_json, "halving" in fields, fields.get("request_id", "")
        )
        return go_to(f"/sweeps/{made.sweep.id}")

    @app.post(ACTIONS + "stop-sweep/{sweep_id}")
    async def stop(caller: Caller, request: Request, sweep_id: str) -> Response:
        sweeps.stop(caller, sweep_id, now="now" in await fields_of(request))
        return JSONResponse({})

    @app.post(ACTIONS + "resume-sweep/{sweep_id}")
    async def resume(caller: Caller, sweep_id: str) -> Response:
        notes = await sweeps.resume(caller, sweep_id)
        return go_to(f"/sweeps/{sweep_id}", notes)

    @app.post(ACTIONS + "delete-sweep/{sweep_id}")
    async def delete(caller: Caller, request: Request, sweep_id: str) -> Response:
        with_checkpoints = "checkpoints" in await fields_of(request)
        count = await sweeps.delete(caller, sweep_id, with_checkpoints)
        rest = f"Checkpoints deleted with them: {count:,}." if with_checkpoints else "Their checkpoints stay."
        return go_to("/sweeps", [f"Deleted sweep {sweep_id} and its runs. {rest}"])


def _read(fields: dict[str, str]) -> tuple[str, list[Document]]:
    return read_job_file(fields.get("job", ""))[0], runs_in(fields)
