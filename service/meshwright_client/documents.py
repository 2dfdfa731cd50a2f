"""Jobs and overrides as the JSON that a service takes. Relative paths mean nothing there, so none is sent."""

import functools
import json
import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
    job: str | os.PathLike[str] | Mapping[str, Any] | JobSpec, overrides: Mapping[str, Any]
) -> tuple[Document, JobSpec]:
    """The job with its overrides, as it is sent and as it is read."""
    if isinstance(job, JobSpec):
        document = job.given()
    elif isinstance(job, Mapping):
        document = dict(job)
    else:
        document = read_document(job)
    document = anchor_paths(apply_overrides(document, overrides), Path.cwd())
    spec = parse_job(document)
    for key, section in (("task", spec.task), ("script", spec.script)):
        if section and isinstance(document[key], dict):
            document[key]["entry"] = section.entry  # It may have been the function itself.
    return document, spec


def anchor_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    def anchor(key: str, value: Any) -> Any:
        alone = anchor_paths(apply_overrides({}, {key: value}), Path.cwd())
        return functools.reduce(operator.getitem, key.split("."), alone)

    return {key: None if value is None else anchor(key, value) for key, value in overrides.items()}


def to_json(document: Mapping[str, Any]) -> str:
    return json.dumps(document, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's numbers, as from a sweep.
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True)
    raise InputError(f"A job holds only text, numbers, lists and dictionaries, not {type(value).__name__}.")
