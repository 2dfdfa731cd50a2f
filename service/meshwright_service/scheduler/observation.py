"""Folds the news of a gang into its job."""

import dataclasses
import signal

from pydantic import ValidationError

from meshwright.events import (
    Described,
    Evaluated,
    Exited,
    ExpertLoads,
    Failed,
    FailureCode,
    Finished,
    HeldOutSince,
    Notice,
    Output,
    Placed,
    Planned,
    Prepared,
    Progress,
    Result,
    Sampled,
    Saved,
    Scored,
    Started,
    Step,
    Tokenizing,
)
from meshwright.launch import describe_exit
from meshwright.spec import Document, JobPlan, JobSpec
from meshwright_service.cluster import Record, Sighting
from meshwright_service.scheduler.causes import blame, rank_name
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.scheduler.stored_plans import carried_over
from meshwright_service.store import Cause, Rank, State, Update

_ADMITTED = ("environment", "priority", "tags", "time_limit_hours", "tracking", "notify")
"""The keys that the service itself acts on, and that preparing never changes."""


def observe(update: Update, sighting: Sighting) -> None:
    assert update.job.gang is not None
    ranks = list(update.job.gang.ranks)
    for index, pid in sighting.pids.items():
        if ranks[index].pid != pid:
            ranks[index] = dataclasses.replace(ranks[index], pid=pid)
    for record in _in_order(sighting.records):
        if record.number >= ranks[record.rank].cursor:
            rank = _apply(update, record, ranks[record.rank], update.now - sighting.lag)
            ranks[record.rank] = dataclasses.replace(rank, cursor=record.number + 1)
    for index, why in sighting.lost.items():
        if not ranks[index].exited:
            if not ranks[index].finished:
                blame(
                    update,
                    Cause(Reason.HOST_LOST, f"Its agent is gone. {why}", update.now, False, rank=index),
                )
            ranks[index] = dataclasses.replace(ranks[index], exited=True)
    if sighting.gone:
        ranks = [dataclasses.replace(rank, exited=True) for rank in ranks]
    if tuple(ranks) != update.job.gang.ranks:  # In most passes, most gangs have no news.
        update.set_gang(ranks=tuple(ranks))


def _in_order(records: tuple[Record, ...]) -> list[Record]:
    """By time, but never out of a rank's own order, even if its clock was set back."""
    latest: dict[int, float] = {}
    keyed = []
    for record in records:
        latest[record.rank] = max(record.time, latest.get(record.rank, record.time))
        keyed.append((latest[record.rank], record))
    return [record for _, record in sorted(keyed, key=lambda pair: pair[0])]


def _apply(update: Update, record: Record, rank: Rank, heard_at: float) -> Rank:
    gang = update.job.gang
    assert gang is not None
    match event := record.event:
        case Planned():
            try:
                update.set(plan=JobPlan.model_validate(event.plan))
            except ValidationError:  # From a newer worker. The job can do without it.
                update.set(plan=None)
                return rank
            update.set_gang(planned=True)
        case Placed() | Described() if resume := update.job.resume:
            field: dict = {"placed" if isinstance(event, Placed) else "described": event}
            update.set(resume=dataclasses.replace(resume, **field))
            return rank
        case Placed():
            update.placed = event
            return rank
        case Described():
            update.described = event
            return rank
        case Progress():
            if gang.action == "train":
                update.heartbeats[update.job.attempt, record.rank] = (rank.host, event)
            if event.preempted:
                _note_preemption(update, record.rank)
            position = (event.stage, event.step, event.part)
            moved_at = rank.moved_at if position == rank.position else heard_at
            return dataclasses.replace(rank, position=position, heard_at=heard_at, moved_at=moved_at)
        case Tokenizing() if gang.action == "prepare":
            left = event.total_bytes - event.done_bytes
            if update.job.reason_code != Reason.TOKENIZING or not left:
                update.set_recovery(bytes_to_tokenize=left, tokenizing_since=update.now)
            # Not a move, since the event says the same.
            reason = f"Tokenizing {event.key}: {event.done_bytes / event.total_bytes:.0%}." if left else ""
            update.set(reason=reason, reason_code=reason and Reason.TOKENIZING)
        case Prepared() if gang.action == "prepare" and record.rank:
            return dataclasses.replace(rank, finished=True)
        case Prepared():
            update.set(spec=_as_admitted(event.spec, update.job.spec))
            if gang.action == "prepare" and update.job.plan and not gang.planned:
                # The choices are a checkpoint's, which may be from before the plan.
                spec = JobSpec.model_validate(event.spec)
                size = spec.training.microbatch_size or spec.training.batch_size
                update.set(plan=carried_over(update.job.plan, spec.replace("training", microbatch_size=size)))
            return dataclasses.replace(rank, finished=gang.action == "prepare")
        case Finished():
            update.set(step=event.step)
            update.set_gang(steps_remain=event.stopped)
            return dataclasses.replace(rank, finished=True)
        case Failed():
            update.add(event, record.time, record.rank)
            if not record.after_kill:
                vague = event.code in (FailureCode.WORKER_ERROR, FailureCode.STORAGE)
                traceback = event.traceback if event.code == FailureCode.USER_ERROR else ""
                blame(update, Cause(event.code, event.message, record.time, vague, traceback, record.rank))
            return dataclasses.replace(rank, failed=True)
        case Exited():
            if not (rank.finished or record.after_kill or rank.failed):
                if event.status == -signal.SIGTERM:
                    _note_preemption(update, record.rank)
                # A rank that loses its peers aborts. SIGKILL comes from outside, mostly for want of memory.
                killed = event.status == -signal.SIGKILL
                hint = "The host may be out of memory." if killed else "The job's logs may say why."
                message = f"The worker {describe_exit(event.status)}. {hint}"
                blame(update, Cause(Reason.WORKER_DIED, message, record.time, not killed, rank=record.rank))
            return dataclasses.replace(rank, exited=True)
        case Started(step=0) | Started(is_borrowed=True) if (saved := update.job.recovery.saved_step) > 0:
            message = (
                f"The job had saved step {saved}, and {update.job.checkpoint_directory} is now empty. "
                "Bring its checkpoints back and resume, or submit a new job to start again."
            )
            blame(update, Cause(FailureCode.CHECKPOINT, message, record.time, False))
            return rank
        case Step() | Evaluated() | Sampled() | Scored() | ExpertLoads() | Saved() if (
            gang.cause and not gang.started
        ):
            return rank  # They would hide the rows of the work that is to be brought back.
        case Started():
            _begin(update)
            update.set(step=event.step, from_step=None, held_out_since=0)
            update.set_gang(started=not update.job.is_script, first_step=event.step)
            if not event.is_borrowed:
                update.set_recovery(saved_step=max(event.step, update.job.recovery.saved_step))
            elif update.job.run:
                update.set(run=dataclasses.replace(update.job.run, first_step=event.step))
            if update.job.state is State.STARTING:
                is_again = update.job.reason and not (event.step or update.job.is_script)
                again = " The job starts again from step 0." if is_again else ""
                update.move(State.RUNNING, update.job.reason_code, update.job.reason + again)
        case HeldOutSince():
            update.set(held_out_since=event.step)
            return rank
        case Step():
            _begin(update)
            update.set(step=event.step)
        case Saved():
            update.set(step=max(event.step, update.job.step))
            if event.step > update.job.recovery.saved_step:
                update.set_recovery(saved_step=event.step, retries=0, setbacks=0)
        case (
            Notice() | Output() | Result() | Tokenizing() | ExpertLoads() | Evaluated() | Sampled() | Scored()
        ):
            pass
    update.add(event, record.time, record.rank)
    return rank


def _as_admitted(prepared: Document, admitted: Document) -> Document:
    """Users' code runs where a job is prepared, so the report must not gain it a secret or a priority."""
    merged = prepared | {key: admitted[key] for key in _ADMITTED if key in admitted}
    return {key: value for key, value in merged.items() if key in admitted or key not in _ADMITTED}


def _begin(update: Update) -> None:
    """The attempt has its state, so a resume's changes now hold."""
    if resume := update.job.resume:
        update.placed, update.described = resume.placed, resume.described
        update.set(resume=None)


def _note_preemption(update: Update, index: int) -> None:
    gang = update.job.gang
    assert gang is not None
    if gang.leaves_for is None or gang.leaves_for[0] != Reason.PREEMPTED:
        update.set_gang(
            leaves_for=(Reason.PREEMPTED, f"{rank_name(gang, index)}: a signal told it to leave.")
        )
