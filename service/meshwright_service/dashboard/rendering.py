"""Templates. Jinja escapes every value, so users' text stays text."""

import base64
import json
import math
import re
import time
from datetime import UTC, datetime
from pathlib import Path

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from meshwright.spec import JobPlan
from meshwright.spec.credentials import hide_credentials
from meshwright.spec.mesh_axes import MESH_AXES
from meshwright_client import Plan, plan_report
from meshwright_client.report import duration_text, size_text, time_range
from meshwright_client.search_space import value_text
from meshwright_service.dashboard.threads import in_rendering_thread
from meshwright_service.jobs import Act, Principal, may
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.store import FIRST_ADMIN, Role

VIEW_TOKEN_HOLDER = Principal("the view token", Role.VIEWER)
"""No user can have this name."""

_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60))
_LONGEST_RESULT = 20_000
_NOTHING = "\N{EN DASH}"
# A terminal's control sequences: colours and cursor moves, titles and links, and choices of character set.
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b]*+(?:\x07|\x1b\\)|[ -/]++[0-~]|)")


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    return next((f"{seconds // size:.0f} {unit} ago" for unit, size in _UNITS if seconds >= size), "just now")


def _until(moment: float) -> str:
    """A forecast, which is too rough for more than one unit."""
    seconds = moment - time.time()
    for unit, size in _UNITS:
        if seconds >= 1.5 * size:
            return f"in about {seconds / size:,.0f} {unit}"
    return "in about a minute" if seconds >= 30 else "within a minute"


def _span(seconds: float | None) -> str:
    """A duration in its two largest units, such as "3 h 20 min"."""
    if seconds is None or not math.isfinite(seconds):
        return _NOTHING
    for (unit, size), (smaller, part) in zip(_UNITS, (*_UNITS[1:], ("s", 1)), strict=True):
        if seconds >= size:
            return f"{seconds // size:,.0f} {unit} {seconds % size // part:.0f} {smaller}"
    return f"{seconds:.0f} s" if seconds >= 10 or not seconds else f"{seconds:.1f} s"


def _public(plan: JobPlan) -> Plan:
    """The plan as the client has it, without its notes, which the pages show separately."""
    return Plan.of(plan.model_dump(exclude={"notes"}))


def _short(number: float) -> str:
    unit, size = next((pair for pair in (("B", 1e9), ("M", 1e6), ("k", 1e3)) if number >= pair[1]), ("", 1))
    return f"{number / size:.{1 if number / size < 100 else 0}f}{unit}"


def _loss(value: float | None) -> str:
    if value is None:
        return _NOTHING
    return f"{value:z.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3g}"


def _displacer(reason: str, reason_code: str) -> str | None:
    """The id of the job that took another's hosts."""
    found = re.match(r"Job (\w+) is ahead", reason) if reason_code == Reason.DISPLACED else None
    return found[1] if found else None


def _readable(result: str) -> str:
    text = json.dumps(json.loads(result), indent=2, ensure_ascii=False)
    if len(text) > _LONGEST_RESULT:
        text = f"{text[:_LONGEST_RESULT]}\n[cut short: `meshwright status` has all of it]"
    return text


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
# The sign-in form carries its own style and icon, since no file is served without the token.
_STATIC = Path(__file__).parent / "static"
_TEMPLATES.globals.update(
    first_admin=FIRST_ADMIN,
    mesh_axes=MESH_AXES,
    view_token_holder=VIEW_TOKEN_HOLDER,
    style=(_STATIC / "style.css").read_text(),
    icon="data:image/svg+xml;base64," + base64.b64encode((_STATIC / "icon.svg").read_bytes()).decode(),
)
_TEMPLATES.filters.update(
    ago=_ago,
    count=lambda number: f"{number:,}",
    displacer=_displacer,
    duration=duration_text,
    hide_credentials=hide_credentials,
    hours=lambda hours: "< 0.01" if 0 < hours < 0.005 else f"{hours:,.2f}",
    loss=_loss,
    percent=lambda share: _NOTHING if share is None else f"{share:.1%}",
    pieces=lambda text, marks: re.split(f"(?<=[{re.escape(marks)}])", text),
    plain=lambda text: _TERMINAL_CODE.sub("", text),
    plan_figures=lambda plan: "\n".join(plan_report(_public(plan))),
    readable=_readable,
    score=lambda score: _NOTHING if score is None or math.isnan(score) else f"{score:z.4g}",
    short=_short,
    size=size_text,
    span=_span,
    step_range=lambda plan: time_range(_public(plan), plan.step_seconds),
    total_range=lambda plan: time_range(_public(plan), plan.total_seconds, _span),
    until=_until,
    value=value_text,
    utc=lambda moment: f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC",
)


async def page(request: Request, template: str, status_code: int = 200, **values: object) -> HTMLResponse:
    values["caller"] = caller = request.state.caller
    values["may"] = lambda act, owner=None: caller is not None and may(caller, Act(act), owner)
    values["may_act"] = caller is not None and may(caller, Act.SUBMIT)
    values["is_team"] = request.app.state.users.are_several
    values["trouble"] = request.app.state.jobs.trouble if caller else ""
    return HTMLResponse(await in_rendering_thread(_render, template, values), status_code)


async def fragment(template: str, **values: object) -> str:
    return (await in_rendering_thread(_render, template, values)).decode()


def _render(template: str, values: dict[str, object]) -> bytes:
    return _TEMPLATES.get_template(template).render(values).encode(errors="backslashreplace")
