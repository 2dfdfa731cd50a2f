"""Keeps a job's data in the cache while a worker reads it, and between the job's workers."""

import contextlib
from collections.abc import Iterator

from meshwright.data.cache_files import FORMAT
from meshwright.data.eviction import LIMIT, keep_to_limit
from meshwright.data.leases import holder_of
from meshwright.launch import Assignment
from meshwright.spec import JobSpec
from meshwright.storage import Location, locate


@contextlib.contextmanager
def reading_data(spec: JobSpec) -> Iterator[None]:
    """What the block opens in the job's cache is in use until the block ends."""
    if (root := _root(spec)) is None:
        yield
        return
    LIMIT.bytes_at(root)  # A bad value is refused before any work is done.
    with holder_of(root).renewing():
        yield


@contextlib.contextmanager
def leasing_data(spec: JobSpec, assignment: Assignment) -> Iterator[None]:
    """As `reading_data`, and the data stays reserved for the job's next worker."""
    if assignment.action == "plan" or (root := _root(spec)) is None:
        yield
        return
    holder, job, is_scheduled = holder_of(root), spec.checkpoint.directory or "", bool(assignment.job)
    is_lead = not (assignment.group and assignment.group.rank)
    with reading_data(spec):
        if assignment.action == "train":
            holder.reserve_for(job, is_scheduled)
        yield
        if assignment.action == "prepare" and is_lead:  # A job that is refused reserves nothing.
            holder.reserve_for(job, is_scheduled)
        # A job that was stopped evicts nothing, since another may be waiting for its chips.
        if is_lead and (assignment.action == "prepare" or holder.is_finished):
            keep_to_limit(root)


def note_finished(spec: JobSpec) -> None:
    """Records that the job has taken its last step, so that its data need not stay reserved."""
    if root := _root(spec):
        holder_of(root).note_finished()


def _root(spec: JobSpec) -> Location | None:
    return locate(spec.data.cache) / FORMAT if spec.data and spec.data.cache else None
