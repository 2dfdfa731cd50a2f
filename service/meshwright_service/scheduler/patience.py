"""A run that `training.patience` has ended before its last step: what it says, and when it may go on."""

from meshwright.spec import Document
from meshwright_service.store import Job, State


def has_ended_early(job: Job) -> bool:
    """For a job whose workers have all finished, with nothing left to do."""
    return bool(job.patience) and job.step < job.total_steps


def why_it_ended(job: Job) -> str:
    count = "evaluation was" if job.patience == 1 else f"{job.patience} evaluations were"
    return f"It ended early, since its last {count} no better than the best (training.patience)."


def _held_out_may_differ(before: Document, after: Document) -> bool:
    """Only a worker can tell whether it does. A key that `after` leaves out may be decided as it was."""
    old, new = before.get("data", {}), after.get("data", {})
    return old.get("eval") != new.get("eval") or any(old.get(key) != value for key, value in new.items())


def out_of_patience(job: Job, spec: Document, step: int) -> str | None:
    """Why a resume from `step` with `spec` is refused, if it would end where the job has ended."""
    if job.state is not State.SUCCEEDED or not has_ended_early(job) or step < job.step:
        return None
    assert job.patience is not None
    patience = spec["training"].get("patience")
    if patience is None or patience > job.patience or _held_out_may_differ(job.spec, spec):
        return None
    return (
        f"training.patience: the job ended early at step {job.step}, and a patience of {patience} is still "
        f"used up there. Raise it to {job.patience + 1} or more, set it to null, or resume from an earlier "
        "step."
    )
