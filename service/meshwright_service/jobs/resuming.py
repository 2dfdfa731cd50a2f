"""What a resume may ask for, and the job that it makes. Nothing here reads the store or a disk."""

import dataclasses
import json

from meshwright.events import Notice
from meshwright.hardware.links import MeasuredLink
from meshwright.spec import Document, InputError, JobSpec, apply_overrides, check_change, parse_job
from meshwright.spec.default_choices import same_work
from meshwright.storage import StorageRoot
from meshwright_client.documents import with_chip
from meshwright_service.cluster import Capacity
from meshwright_service.jobs import admission
from meshwright_service.jobs.links import notes_on_kept_layout
from meshwright_service.scheduler import Reason, carried_over, nothing_to_train, out_of_patience
from meshwright_service.store import Ended, Job, Recovery, Resume, State, Update


@dataclasses.dataclass(frozen=True)
class Changed:
    """An ended job with a resume's overrides."""

    job: Job
    before: JobSpec
    requested: Document
    spec: JobSpec
    keys: tuple[str, ...]
    """Those that the overrides set."""

    @classmethod
    def of(cls, job: Job, step: int | None, overrides_json: str, capacity: Capacity) -> "Changed":
        overrides = admission.parse_object("overrides_json", overrides_json or "{}")
        _check_request(job, step, overrides)
        before = parse_job(job.spec, may_be_prepared=True)
        requested = apply_overrides(job.requested, overrides)
        admission.parse_object("the changed job", json.dumps(requested))
        spec = admission.fit(requested, capacity, before)
        if spec.kind != before.kind:
            raise InputError(
                f"{spec.kind}: job {job.id} is a {before.kind}, and stays one. Submit a new job."
            )
        return cls(job, before, requested, spec, tuple(overrides))

    def resumed(
        self,
        first_step: int,
        asked_step: int | None,
        force: bool,
        storage: StorageRoot,
        links: tuple[MeasuredLink, ...],
    ) -> tuple[Job, JobSpec, list[str]]:
        """The job that goes on from `first_step`, its spec, and notes on what the overrides change."""
        job, before, spec = self.job, self.before, self.spec
        # The default follows --storage, which may have changed since.
        directory = spec.checkpoint.directory or before.checkpoint.directory
        # A job that never trained may have been refused for not matching what its directory holds.
        has_work = first_step > 0 and job.step > 0
        if directory != before.checkpoint.directory:
            if has_work:
                raise InputError(
                    "checkpoint.directory: a job stays with its checkpoints. "
                    "To go on from another directory, submit a new job with it."
                )
            first_step = 0
        spec = storage.with_default_paths(spec.replace("checkpoint", directory=directory), job.id)
        notes = check_change(before, spec, step=first_step) if has_work else []
        document = spec.document()
        if refusal := nothing_to_train(document, first_step) or out_of_patience(job, document, first_step):
            raise InputError(refusal)
        if job.is_script:
            notes.append("A script has no checkpoint, so it runs again from the start.")
        if asked_step is not None and asked_step < job.recovery.saved_step:
            notes.append(
                f"The checkpoints past step {asked_step} are set aside. A later resume can name one."
            )
        ended = Ended.of(job)
        if job.reason_code == Reason.RESUME_REFUSED:
            ended = dataclasses.replace(ended, reason_code="", reason="", traceback="")
        run = job.run
        if run and (job.reason_code == Reason.HALVED or job.state is State.SUCCEEDED):
            run = dataclasses.replace(run, rungs=0)  # Its sweep is done with it, so it runs to its end.
        is_same = same_work(before, spec)
        plan = carried_over(job.plan, spec) if is_same else None
        if plan and has_work and spec.parallelism.mesh is None:
            notes += notes_on_kept_layout(plan, spec, links)
        resumed = dataclasses.replace(
            job,
            resume=Resume(ended),
            requested=with_chip(self.requested, spec),
            spec=document,
            force=force or (is_same and job.force),
            plan=plan,
            run=run,
            from_step=asked_step,
            recovery=Recovery(saved_step=first_step, links=links),
        )
        return resumed, spec, notes


def begin(job: Job, notes: list[str], now: float) -> Update:
    update = Update(job, now)
    update.set(queued_at=now)
    update.move(State.PREPARING)
    for note in notes:
        update.add(Notice(note))
    return update


def _check_request(job: Job, step: int | None, overrides: Document) -> None:
    if step is not None and not 0 <= step < 2**31:
        raise InputError(f"step: expected the step of a checkpoint, got {step}.")
    if "code" in overrides:
        same_directory = "." if job.is_script else f" with checkpoint.directory={job.checkpoint_directory}"
        raise InputError(
            "code: a job keeps the code that it was sent with. "
            f"To use other code, submit a new job{same_directory}"
        )
    if job.is_script and step is not None:
        raise InputError("step: a script has no checkpoints. Leave it out to run the script again.")
