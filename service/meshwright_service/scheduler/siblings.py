"""What the runs of a sweep share as they are prepared: one tokenizes their data, and one plans their step."""

import json
from collections.abc import Hashable, Sequence

from meshwright.spec import apply_overrides
from meshwright_service.store import Job, State, Update


class Siblings:
    def __init__(self, jobs: Sequence[Job]) -> None:
        """`jobs` are the live ones, oldest first."""
        sweeps = {job.run.sweep for job in jobs if job.run and job.state is State.PREPARING}
        runs = [job for job in jobs if job.run and job.run.sweep in sweeps and _is_as_submitted(job)]
        self._first: dict[Hashable, Job] = {}
        """For each piece of work, a run that has done it, or else the one that will."""
        for job in sorted(runs, key=lambda job: not _is_prepared(job)):
            for key in (_data_of(job), _step_of(job)):
                self._first.setdefault(key, job)

    def must_wait(self, job: Job) -> bool:
        """Whether another run has yet to do work that this one needs too."""
        if not (job.run and _is_as_submitted(job)):
            return False
        firsts = (self._first[key] for key in (_data_of(job), _step_of(job)))
        return any(first.id != job.id and not _is_prepared(first) for first in firsts)

    def lend_plan(self, update: Update) -> None:
        """Gives a run that has just got its gang the plan of one with the same step, if there is any."""
        job = update.job
        if not (job.run and _is_as_submitted(job)):
            return
        first = self._first[_step_of(job)]
        if (spec := first.recovery.full_spec) and (plan := first.recovery.full_plan):
            choices = {f"training.{key}": spec["training"].get(key) for key in ("remat", "microbatch_size")}
            choices["parallelism.mesh"] = spec["parallelism"]["mesh"]
            made = {key: value for key, value in choices.items() if value is not None}
            update.set(spec=apply_overrides(job.spec, made), plan=plan)
            update.set_gang(planned=True)


def _is_as_submitted(job: Job) -> bool:
    """A resume may change a run, which is then like no other."""
    return job.queued_at == job.created_at


def _is_prepared(job: Job) -> bool:
    return job.recovery.full_spec is not None


def _data_of(job: Job) -> Hashable:
    """A script has no data, and so a key of its own."""
    assert job.run is not None
    values = [value for key, value in sorted(job.run.values.items()) if key.partition(".")[0] == "data"]
    return (job.run.sweep, json.dumps(values)) if "data" in job.spec else job.id


def _step_of(job: Job) -> Hashable:
    assert job.run is not None
    return job.run.sweep, job.run.program
