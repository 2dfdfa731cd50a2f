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
from meshwright.spec.frozen import FrozenSpec
from meshwright.spec.mistakes import inner_section
from meshwright.spec.objective import KINDS, ObjectiveSpec, RewardSpec

_HEADER = "| key | default | meaning |\n|---|---|---|\n"
_TABLES = {"accelerator": list(CHIPS), "preset": list(PRESETS)}


def parts(section: type[BaseModel] = JobSpec, path: str = "") -> Iterator[str]:
    yield f"\n### {f'`{path[:-1]}`' if path else 'Top level'}\n\n{section.__doc__}\n\n"
    yield _HEADER
    nested = {}
    for name, field in section.model_fields.items():
        if (inner := inner_section(field)) and f"{path}{name}" != "data.eval":  # As `data.train`.
            nested[name] = inner
        if field.description:
            yield _row(name, field)
    for name, kind in nested.items():
        yield from parts(kind, f"{path}{name}.")
        if kind is ModelSpec:
            yield from _families()
        if kind is ObjectiveSpec:
            yield from _objectives()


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


def _objectives() -> Iterator[str]:
    for kind, section in KINDS.items():
        yield f"\n### `objective` of kind `{kind}`\n\n{section.__doc__}\n\n{_HEADER}"
        yield from (_row(name, field) for name, field in section.model_fields.items() if name != "kind")
    yield from parts(RewardSpec, "objective.rewards.")
    yield f"\n### `objective.reference` and `objective.teacher`\n\n{FrozenSpec.__doc__}\n\n{_HEADER}"
    yield from (_row(name, field) for name, field in FrozenSpec.model_fields.items())


def _row(name: str, field: FieldInfo) -> str:
    kinds = (field.annotation, *typing.get_args(field.annotation))
    return f"| `{name}` | {_default(field)} | {field.description}{_choices(name, kinds)} |\n"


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
