"""The routes. All are coroutines, because only the event loop's thread may use the store."""

import importlib.util
import math
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from meshwright.events import Started, Step
from meshwright_service.dashboard.rendering import page
from meshwright_service.dashboard.sign_in import SignIn
from meshwright_service.jobs import Conflict, Jobs, UnknownJob

_JOBS_ON_A_PAGE = 50
_POINTS_IN_A_RESPONSE = 5_000
_HEADERS = {
    # Plotly sets styles inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

Position = Annotated[int, Query(ge=0, lt=2**63)]


def make_dashboard(jobs: Jobs, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.middleware("http")(SignIn(token))
    app.middleware("http")(_add_headers)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))

    @app.exception_handler(UnknownJob)
    async def unknown_job(request: Request, error: UnknownJob) -> Response:
        return page("missing.html", 404)

    @app.get("/")
    async def job_list(before: Position = 0) -> Response:
        found, older = jobs.page(before, _JOBS_ON_A_PAGE)
        return page("jobs.html", jobs=found, older=older, is_first=not before)

    @app.get("/jobs/{job_id}")
    async def job_page(job_id: str) -> Response:
        try:
            checkpoints, problem = await jobs.checkpoints(job_id), None
        except Conflict as error:
            checkpoints, problem = [], str(error)
        job = jobs.get(job_id)
        return page("job.html", job=job, result=jobs.result(job), checkpoints=checkpoints, problem=problem)

    @app.get("/jobs/{job_id}/curve")
    async def curve(job_id: str, cursor: Position = 0) -> Response:
        """What the curves gain after `cursor`. A change with no loss takes back the points past it."""
        changes: list[dict[str, Any]] = []
        async for entry in jobs.history(job_id, cursor, follow=False):
            cursor, event = entry.cursor, entry.event
            if isinstance(event, Started):
                changes.append({"step": event.step})
            elif isinstance(event, Step):
                changes.append(_point(event))
            if len(changes) == _POINTS_IN_A_RESPONSE:
                break
        more = len(changes) == _POINTS_IN_A_RESPONSE
        return JSONResponse({"cursor": cursor, "changes": changes, "more": more})

    @app.get("/plotly.min.js")
    async def chart_library() -> Response:
        """From the plotly wheel, without importing it."""
        package = importlib.util.find_spec("plotly")
        assert package is not None
        assert package.origin is not None
        script = Path(package.origin).parent / "package_data" / "plotly.min.js"
        return FileResponse(script, headers={"Cache-Control": "private, max-age=86400"})

    return app


async def _add_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await call_next(request)
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _point(step: Step) -> dict[str, Any]:
    point: dict[str, Any] = {"step": step.step, "loss": _finite(step.loss), "eval": _finite(step.eval_loss)}
    if step.metrics:
        point["metrics"] = {name: _finite(value) for name, value in step.metrics.items()}
    return point


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
