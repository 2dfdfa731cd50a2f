"""Events as lines of JSON. Unknown kinds and fields are ignored, so the two ends may differ in version."""

import dataclasses
import json
import typing

from meshwright.events.kinds import Event

_KINDS = {kind.__name__.lower(): kind for kind in typing.get_args(Event)}


def encode(event: Event) -> str:
    return json.dumps({"kind": type(event).__name__.lower(), **dataclasses.asdict(event)})


def decode(line: str) -> Event | None:
    """The event, or None for one of an unknown kind."""
    values = json.loads(line)
    if (kind := _KINDS.get(values["kind"])) is None:
        return None
    return kind(
        **{field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values}
    )
