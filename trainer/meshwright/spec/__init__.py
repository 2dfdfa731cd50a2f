"""The job file: its schema, how it is read, and the arithmetic that it must satisfy."""

from meshwright.schema.errors import InputError
from meshwright.spec.changes import check_change
from meshwright.spec.default_choices import resolve
from meshwright.spec.documents import Document, anchor_paths, apply_overrides, parse_override, read_document
from meshwright.spec.job import JobSpec
from meshwright.spec.loading import load_job, parse_job
from meshwright.spec.plan import JobPlan
from meshwright.spec.resolved import ResolvedJob
from meshwright.spec.resources import Offer, resolve_resources

__all__ = [
    "Document",
    "InputError",
    "JobPlan",
    "JobSpec",
    "Offer",
    "ResolvedJob",
    "anchor_paths",
    "apply_overrides",
    "check_change",
    "load_job",
    "parse_job",
    "parse_override",
    "read_document",
    "resolve",
    "resolve_resources",
]
