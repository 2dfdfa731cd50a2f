"""Jobs and overrides as the JSON that a service takes. Relative paths mean nothing there, so none is sent."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.hardware.chips import RESERVED_NAMES
from meshwright.hardware.custom import users_definitions
from meshwright.spec import (
    Document,
    InputError,
    JobSpec,
    anchor_paths,
    apply_overrides,
    parse_job,
    read_document,
)


def job_document(
    job: str | os.PathLike[str] | Mapping[str, Any] | JobSpec,
    overrides: Mapping[str, Any],
    run: Mapping[str, Any] | None = None,
) -> tuple[Document, JobSpec]:
    """The job with its overrides, as it is sent and as it is read.

    A sweep's job may be incomplete, so it is read with the values of one `run`, and sent without them.
    """
    if isinstance(job, JobSpec):
        document = job.given()
    elif isinstance(job, Mapping):
        document = dict(job)
    else:
        document = read_document(job)
    document = anchor_paths(apply_overrides(document, overrides), Path.cwd())
    spec = parse_job(apply_overrides(document, run) if run else document)
    for key, section in (("task", spec.task), ("script", spec.script)):
        if section and isinstance(document.get(key), dict):
            document[key]["entry"] = section.entry  # It may have been the function itself.
    has_own_chip = run and "resources.accelerator" in run
    return document if has_own_chip else with_chip(document, spec), spec


def with_chip(document: Document, spec: JobSpec) -> Document:
    """Adds the figures of a user-defined chip to the job, since the service may not have the chips file."""
    if spec.resources.custom_chip is None or not isinstance(document.get("resources"), dict):
        return document
    return apply_overrides(document, {"resources.custom_chip": spec.resources.custom_chip})


def with_named_chip(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As `with_chip`, for overrides. A name that is not known here is left for the service to judge."""
    name = str(overrides.get("resources.accelerator") or "cpu").lower()
    try:
        definition = None if name in RESERVED_NAMES else users_definitions().get(name)
    except ValueError as error:
        raise InputError(f"resources.accelerator: {error}") from None
    return {"resources.custom_chip": definition, **overrides} if definition else dict(overrides)


def anchor_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    def anchor(key: str, value: Any) -> Any:
        alone: Any = anchor_paths(apply_overrides({}, {key: value}), Path.cwd())
        for _ in key.split("."):
            (alone,) = alone.values()
        return alone

    return {key: None if value is None else anchor(key, value) for key, value in overrides.items()}


def to_json(document: Mapping[str, Any]) -> str:
    return json.dumps(document, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True)
    raise InputError(f"A job holds only text, numbers, lists and dictionaries, not {type(value).__name__}.")
