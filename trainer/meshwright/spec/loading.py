"""From a document to a checked spec, with one clear line for the first mistake."""

import difflib
import os
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from meshwright.schema.errors import InputError, one_of
from meshwright.spec.credentials import hide_credentials
from meshwright.spec.documents import Document, anchor_paths, apply_overrides, read_document
from meshwright.spec.job import JobSpec
from meshwright.spec.resources import resolve_resources
from meshwright.spec.unused_keys import check_effects
from meshwright.spec.validation import check_job
from meshwright.spec.values import MOST_BYTES, MOST_VALUES, checked_copy, dotted, places_of_nuls, refuse

_TAGS = ("[path]", "[entry]", "[key]")
_PROBLEMS = {
    "model_type": "expected a section of keys",
    "int_parsing": "expected a whole number",
    "int_type": "expected a whole number",
    "int_from_float": "expected a whole number",
    "float_parsing": "expected a number",
    "float_type": "expected a number",
    "string_type": "expected text",
    "string_too_short": "expected some text",
    "too_short": "expected at least one entry",
}


def load_job(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> JobSpec:
    """Reads and checks a job file. Paths in `overrides` are relative to the working directory."""
    return parse_job(anchor_paths(apply_overrides(read_document(path), overrides or {}), Path.cwd()))


def parse_job(document: Document, may_be_prepared: bool = False, before: JobSpec | None = None) -> JobSpec:
    """Checks the schema, and all the arithmetic that does not depend on what a cluster has.

    A job that `may_be_prepared` was accepted once, so it is not refused for a key that has no effect.
    Nor is one that is resumed, for a value that it had `before`.
    """
    document = checked_copy(document, most_values=MOST_BYTES if may_be_prepared else MOST_VALUES)
    try:
        spec = JobSpec.model_validate(document)
    except ValidationError as failure:
        errors = [
            error
            for error in failure.errors(include_url=False)
            if error["type"] != "default_factory_not_called"
        ]
        # A misspelt key also makes the right one missing, and the spelling is what helps.
        raise InputError(
            _describe(min(errors, key=lambda error: error["type"] != "extra_forbidden"))
        ) from None
    check_job(spec)
    if not may_be_prepared:
        _check_new(spec, document, before)
    resources = spec.resources
    if resources.accelerator == "cpu" or (resources.accelerator and resources.topology):
        resolve_resources(spec)
    return spec


def _check_new(spec: JobSpec, document: Document, before: JobSpec | None) -> None:
    # A spec that is filled in has the steps that its epochs came to, and the worker compares the two.
    if spec.training.steps and spec.training.epochs and not spec.training.is_filled_in:
        raise InputError("training.epochs: training.steps is given too. Keep one of the two.")
    check_effects(spec, before)
    accepted = set(places_of_nuls(before.document())) if before else set()
    for place in places_of_nuls(document):
        if place not in accepted:
            refuse(place, "text may not hold a NUL character. Take it out")
    resources = document.get("resources")
    if isinstance(resources, dict) and resources.get("custom_chip") and not spec.resources.accelerator:
        raise InputError(
            "resources.custom_chip: this has no effect alone. Set resources.accelerator to its name."
        )


def _describe(error: ErrorDetails) -> str:
    parts = [part for part in error["loc"] if isinstance(part, str) and part not in _TAGS]
    key = dotted(tuple(parts))
    given = hide_credentials(repr(error["input"]))[:80]
    match error["type"]:
        case "extra_forbidden":
            return f"{key}: unknown key. {_suggest(parts)}"
        case "invalid-json-value":
            return f"{key}: expected text, a number, a list or a dictionary, got {given}."
        case "missing":
            return f"{key}: this key is required."
        case "value_error":
            return f"{key}: {error['ctx']['error']}."
        case "literal_error":
            return f"{key}: {given} is not known. Use {error['ctx']['expected'].replace(chr(39), '')}."
        case "string_pattern_mismatch" if parts[-1] == "topology":
            return f"{key}: expected a shape such as 4x4 or 2x2x4, got {given}."
        case "string_pattern_mismatch" if parts[-1] == "pip":
            return f"{key}: expected a requirement such as einops==0.8, and no option of pip's, got {given}."
        case "string_pattern_mismatch":
            return f"{key}: control characters are not allowed, got {given}."
        case kind:
            problem = _PROBLEMS.get(kind, error["msg"].replace("Input should", "must"))
            return f"{key}: {problem}, got {given}."


def _suggest(parts: list[str]) -> str:
    section, name = parts[:-1], parts[-1][:100]
    keys = list(_keys(JobSpec))
    siblings = [key[-1] for key in keys if list(key[:-1]) == section]
    if elsewhere := [key for key in keys if list(key[-len(name.split(".")) :]) == name.split(".")]:
        *parents, last = min(elsewhere, key=len)
        return f"Did you mean {last}, {'under ' + '.'.join(parents) if parents else 'at the top level'}?"
    if close := difflib.get_close_matches(name.lower(), siblings, n=1):
        return f"Did you mean {close[0]}?"
    return f"Use {one_of(siblings)}."


def _keys(section: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (name,)
        if inner := section_in(field.annotation):
            yield from ((name, *key) for key in _keys(inner))


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a key holds, alone or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)
