"""From a document to a checked spec."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.schema.errors import InputError
from meshwright.spec.documents import Document, anchor_paths, apply_overrides, read_document
from meshwright.spec.job import JobSpec
from meshwright.spec.json_values import MOST_BYTES, MOST_VALUES, checked_copy, places_of_nuls, refuse
from meshwright.spec.mistakes import naming_mistakes
from meshwright.spec.objective import class_for
from meshwright.spec.objective_checks import check_rewards_have_code
from meshwright.spec.resources import resolve_resources
from meshwright.spec.unused_keys import check_effects
from meshwright.spec.validation import check_job


def load_job(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> JobSpec:
    """Reads and checks a job file. Paths in `overrides` are relative to the working directory."""
    return parse_job(anchor_paths(apply_overrides(read_document(path), overrides or {}), Path.cwd()))


def parse_job(document: Document, may_be_prepared: bool = False, before: JobSpec | None = None) -> JobSpec:
    """Checks the schema, and all the arithmetic that does not depend on what a cluster has.

    A job that `may_be_prepared` was accepted once, so it is not refused for a key that has no effect.
    Nor is one that is resumed, for a value that it had `before`.
    """
    document = checked_copy(document, most_values=MOST_BYTES if may_be_prepared else MOST_VALUES)
    with naming_mistakes(JobSpec, objective=class_for(document.get("objective"))):
        spec = JobSpec.model_validate(document)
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
    check_rewards_have_code(spec)
    accepted = set(places_of_nuls(before.document())) if before else set()
    for place in places_of_nuls(document):
        if place not in accepted:
            refuse(place, "text may not hold a NUL character. Take it out")
    resources = document.get("resources")
    if isinstance(resources, dict) and resources.get("custom_chip") and not spec.resources.accelerator:
        raise InputError(
            "resources.custom_chip: this has no effect alone. Set resources.accelerator to its name."
        )
