"""Puts the routes together. All are coroutines, because only the event loop's thread may use the store."""

import importlib.util
import logging
import sqlite3
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from meshwright.events.texts import encodable
from meshwright.spec import InputError
from meshwright.spec.credentials import hide_credentials
from meshwright_service.dashboard import (
    actions,
    curves,
    job_pages,
    pages,
    prometheus,
    sweep_pages,
    team_pages,
)
from meshwright_service.dashboard.access import ACTIONS, Access, Keys
from meshwright_service.dashboard.rendering import page
from meshwright_service.dashboard.threads import in_rendering_thread
from meshwright_service.jobs import Conflict, Denied, DuplicateRequest, NotFound, Operations, PlanFailed
from meshwright_service.scheduler import PlannerBusy, PlanTimeout
from meshwright_service.store import StoreFull

_LOG = logging.getLogger(__name__)
_HEADERS = {
    # Bars and tiles get their sizes and colours inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    # With no referrer at all, a browser would also hide the origin of our own forms.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_STATUS: dict[type[Exception], int] = {
    InputError: 400,
    RequestValidationError: 400,
    Denied: 403,
    NotFound: 404,
    HTTPException: 404,
    Conflict: 409,
    DuplicateRequest: 409,
    PlanFailed: 409,
    PlannerBusy: 503,
    PlanTimeout: 504,
    StoreFull: 507,
    sqlite3.Error: 500,
}


def make_dashboard(
    operations: Operations, keys: Keys, health: prometheus.Health, sessions_file: Path
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.jobs = jobs = operations.jobs
    app.state.users = users = operations.users
    app.add_middleware(GZipMiddleware, compresslevel=1)
    app.middleware("http")(Access(keys, users, sessions_file))
    app.middleware("http")(_add_headers)
    for kind in _STATUS:
        app.exception_handler(kind)(_refuse)
    pages.add_routes(app, jobs, users)
    job_pages.add_routes(app, jobs)
    curves.add_routes(app, jobs)
    actions.add_routes(app, jobs, users)
    sweep_pages.add_routes(app, jobs, operations.sweeps)
    team_pages.add_routes(app, jobs, users)
    prometheus.add_routes(app, jobs, health)
    app.get("/chart.js")(_chart_library)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    return app


async def _chart_library() -> Response:
    """Chart.js, from the chartkick wheel."""
    package = importlib.util.find_spec("chartkick")
    assert package is not None
    assert package.origin is not None
    script = Path(package.origin).parent / "django" / "static" / "chartkick" / "Chart.bundle.js"
    return FileResponse(script, headers={"Cache-Control": "private, max-age=86400"})


async def _refuse(request: Request, error: Exception) -> Response:
    status, message = next(code for kind, code in _STATUS.items() if isinstance(error, kind)), str(error)
    match error:
        case RequestValidationError():
            first = error.errors()[0]
            message = f"{first['loc'][-1]}: {first['msg']}."
        case NotFound():
            message = f"{message.partition('. `')[0]}. It may have been deleted."
        case HTTPException():
            status, message = error.status_code, f"{error.detail}."
        case sqlite3.Error():
            _LOG.error("A page failed.", exc_info=error)
            message = f"The service's store failed: {error}."
    message = encodable(await in_rendering_thread(hide_credentials, message))
    if request.scope["path"].startswith(ACTIONS):
        return JSONResponse({"error": message}, status)
    return await page(request, "refusal.html", status, is_missing=status == 404, message=message)


async def _add_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await call_next(request)
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    # A browser's Back button shows what it has stored without asking, even after signing out.
    is_static = request.scope["path"].startswith("/static/") and response.status_code < 400
    response.headers.setdefault("Cache-Control", "no-cache" if is_static else "no-store")
    return response
