"""How a job ends: as it was before, if its resume never started, and alone, if the service errs over it."""

import contextlib
import logging
from collections.abc import Iterator

from meshwright.events import Notice
from meshwright.events.texts import encodable
from meshwright.spec import Document
from meshwright.spec.credentials import hide_credentials
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.store import Job, Mark, State, StateChange, Update

_LOG = logging.getLogger(__name__)
_LONGEST_ERROR = 300
_SWEEP_STOPS = (Reason.HALVED, Reason.SWEEP_STOPPED)


def end(update: Update, state: State, code: str = "", reason: str = "", traceback: str = "") -> None:
    resume = update.job.resume
    update.set(resume=None)
    if resume is None or state is State.SUCCEEDED:
        update.move(state, code, reason, traceback)
        return
    before = resume.before
    update.set(**vars(before), from_step=None)
    if state is State.FAILED:
        # A job that had failed is failed anyway, and its code then says what to do next.
        code = code if before.state is State.FAILED else Reason.RESUME_REFUSED
        reason = f"{reason} The resume did not start, so the job is as it was."
        update.set(reason_code=code, reason=reason, traceback=traceback)
    else:
        update.add(Notice("The resume was stopped before it had started, so the job is as it was."))
        if code in _SWEEP_STOPS and before.state is State.STOPPED:
            update.set(reason_code=code, reason=reason)
    update.add(StateChange(before.state, update.job.reason, update.job.reason_code))


def nothing_to_train(spec: Document, step: int) -> str | None:
    """Why a resume from `step` is refused, if the job's steps are known to end there or sooner."""
    training = spec.get("training", {})
    if not 0 < training.get("steps", 0) <= step:
        return None
    key = "epochs" if "epochs" in training else "steps"
    return (
        f"training.{key}: the job would go on from step {step} and end at step {training['steps']}, so it "
        f"has nothing to train. Raise training.{key}, or resume from an earlier step."
    )


def failure_of(job: Job, now: float, error: Exception) -> Update:
    """For an error of the service's own about this job. Its workers go with its gang."""
    _LOG.error("Job %s has failed by an error in the service.", job.id, exc_info=error)
    said = hide_credentials(f"{type(error).__name__}: {error}").partition("\n")[0][:_LONGEST_ERROR]
    reason = f"The service could not handle this job: {encodable(said)}"
    update = Update(job, now)
    update.set(gang=None)
    end(update, State.FAILED, Reason.SERVICE_ERROR, f"{reason.rstrip('.')}.")
    if job.ranks:
        update.add(Mark(f"Attempt {job.attempt} has ended. {update.job.reason}"))
    return update


@contextlib.contextmanager
def alone(update: Update) -> Iterator[None]:
    """An error in the block fails the update's job, in place of what the block did to it, and no other."""
    job, entries = update.job, list(update.entries)
    try:
        yield
    except Exception as error:
        update.entries = entries
        fail_alone(update, error, job)


def fail_alone(update: Update, error: Exception, job: Job | None = None) -> None:
    """`job` is as it was before the work that raised the error."""
    failure = failure_of(job or update.job, update.now, error)
    update.job, update.entries = failure.job, [*update.entries, *failure.entries]
