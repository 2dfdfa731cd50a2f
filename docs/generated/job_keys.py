"""The tables of keys, from the schema."""

import json
import typing
from collections.abc import Iterator

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from meshwright.families.config import ModelSpec
from meshwright.families.table import FAMILIES, PRESETS
from meshwright.hardware import CHIPS
from meshwright.spec import JobSpec
from meshwright.spec.mistakes import section_in

_TABLES = {"accelerator": list(CHIPS), "preset": list(PRESETS)}


def parts(section: type[BaseModel] = JobSpec, path: str = "") -> Iterator[str]:
    yield f"\n### {f'`{path[:-1]}`' if path else 'Top level'}\n\n{section.__doc__}\n\n"
    yield "| key | default | meaning |\n|---|---|---|\n"
    nested = {}
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        if (inner := section_in(field.annotation)) and f"{path}{name}" != "data.eval":  # As `data.train`.
            nested[name] = inner
        if field.description:
            yield f"| `{name}` | {_default(field)} | {field.description}{_choices(name, kinds)} |\n"
    for name, kind in nested.items():
        yield from parts(kind, f"{path}{name}.")
        if kind is ModelSpec:
            yield from _families()


def _families() -> Iterator[str]:
    yield "\n### The families' own keys\n\n"
    yield "These go in `model`. A shared key is listed where its default differs.\n\n"
    yield "| family | key | default | meaning |\n|---|---|---|---|\n"
    for family_name, family in FAMILIES.items():
        for name, field in family.model_fields.items():
            shared = ModelSpec.model_fields.get(name)
            if not shared or (shared.default, shared.default_factory) != (
                field.default,
                field.default_factory,
            ):
                yield f"| `{family_name}` | `{name}` | {_default(field)} | {field.description or ''} |\n"


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default is None:
        return ""
    return "`" + json.dumps(field.default).strip('"') + "`"


def _choices(name: str, kinds: tuple[object, ...]) -> str:
    literals = [kind for kind in kinds if typing.get_origin(kind) is typing.Literal]
    values = _TABLES.get(name) or [value for kind in literals for value in typing.get_args(kind)]
    return " One of " + ", ".join(f"`{value}`" for value in values) + "." if len(values) > 1 else ""
