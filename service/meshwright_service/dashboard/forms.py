"""What all forms have in common: how their fields arrive, and how an action answers."""

from collections.abc import Iterable

import orjson
from fastapi import Request, Response
from fastapi.responses import JSONResponse

from meshwright.events.texts import encodable
from meshwright.spec import InputError
from meshwright.spec.documents import MOST_BYTES
from meshwright_service.dashboard.access import read_body
from meshwright_service.dashboard.job_files import TOO_LARGE
from meshwright_service.dashboard.threads import in_rendering_thread


async def fields_of(request: Request) -> dict[str, str]:
    """The form's fields that are filled in."""
    if (body := await read_body(request, 2 * MOST_BYTES)) is None:
        raise InputError(TOO_LARGE)
    return await in_rendering_thread(_parse_fields, body)


def number_in(fields: dict[str, str], name: str) -> int | None:
    try:
        return int(fields[name][:30]) if name in fields else None
    except ValueError:
        raise InputError(f"{name}: expected a whole number, got {fields[name][:30]!r}.") from None


def go_to(location: str, notes: Iterable[str] = ()) -> Response:
    """Sends the browser to a page, which shows the notes above its content."""
    return JSONResponse({"location": location, "notes": [encodable(note) for note in notes]})


def _parse_fields(body: bytes) -> dict[str, str]:
    try:
        return {name: text for name, text in orjson.loads(body or "{}").items() if text.strip()}
    except (ValueError, AttributeError):
        raise InputError("Expected a JSON object of texts.") from None
