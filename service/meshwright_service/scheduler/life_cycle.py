"""What a gang is told next, and what its end means for its job."""

import math
from typing import Literal

from meshwright.events import FailureCode
from meshwright_service.cluster import Capacity
from meshwright_service.scheduler.causes import blame, rank_name
from meshwright_service.scheduler.ending import end, nothing_to_train
from meshwright_service.scheduler.patience import has_ended_early, why_it_ended
from meshwright_service.scheduler.reasons import FAULTS, Reason
from meshwright_service.store import Cause, Gang, Job, Mark, Order, Rank, State, Update

EXIT_SECONDS = 30.0
"""How long workers that are done, or killed, get to exit and hand over their last lines."""

NODE_NEWS_SECONDS = 3.0
"""How much later than an agent's death the loss of its node may be known."""

_LONGEST_PAUSE_SECONDS = 600.0
# Ray can take half a minute to give up a node that has gone silent.
_LATE_NEWS_SECONDS = 90.0


def give_gang(update: Update, action: Literal["prepare", "train"], ranks: tuple[Rank, ...]) -> None:
    number = update.job.gangs + 1
    update.set(gangs=number, gang=Gang(f"{update.job.id}-{number}", action, ranks, launched_at=update.now))


def request_stop(update: Update, now: bool, code: str = "", why: str = "") -> None:
    """Has the job save and stop. With `now`, or with nothing to save yet, its workers are killed."""
    if update.job.gang is not None:
        if update.job.state is not State.STOPPING:
            update.set_gang(stops_for=(code, why))
        update.move(State.STOPPING)
        _order(update, Order.KILL if now else Order.SAVE_AND_STOP)
    elif not update.job.state.ended:
        end(update, State.STOPPED, code, why)


def seconds_left(job: Job, now: float) -> float:
    """For which the job may still hold hosts, by its `time_limit_hours`."""
    if job.time_limit_hours is None:
        return math.inf
    attempt = job.gang.held_until(now) - job.gang.launched_at if job.gang and job.ranks else 0.0
    return job.time_limit_hours * 3600 - job.recovery.held_seconds - attempt


def enforce_time_limit(update: Update) -> None:
    job = update.job
    if seconds_left(job, update.now) <= 0 and not job.state.ended and job.state is not State.STOPPING:
        why = f"It has held its hosts for {job.time_limit_hours:g} h (time_limit_hours)."
        request_stop(update, False, Reason.TIME_LIMIT, why)


def ask_to_leave(update: Update, code: Reason, why: str) -> None:
    """Has the job save, give up its hosts and wait for others."""
    assert update.job.gang is not None
    if update.job.gang.leaves_for is None:
        update.set_gang(leaves_for=(code, why))
    _order(update, Order.SAVE_AND_STOP)


def wait_for_sweep(update: Update) -> None:
    run = update.job.run
    assert run is not None
    if run.is_held:
        why = "It waits for another run of its sweep to compile the step that they share."
    else:
        why = f"It waits at step {update.job.recovery.saved_step} to be compared with the sweep's other runs."
    update.move(State.QUEUED, Reason.WAITING_FOR_SWEEP, why)


def advance(update: Update, capacity: Capacity, draining: bool, lag: float = 0.0) -> None:
    """`draining` means that the cluster is about to end, so every job should save. `lag` is its news'."""
    gang, nodes = update.job.gang, {node.id: node for node in capacity.nodes}
    assert gang is not None
    for index, rank in enumerate(update.job.ranks):
        if rank.node in nodes and nodes[rank.node].draining:
            ask_to_leave(update, Reason.PREEMPTED, f"{rank_name(gang, index)}: its node is being drained.")
    if gang.cause is not None:
        _order(update, Order.KILL)  # The other ranks would wait for the failed one for ever.
    elif draining or gang.leaves_for:
        _order(update, Order.SAVE_AND_STOP)
    gang = update.job.gang
    assert gang is not None
    if gang.ending_since is not None and update.now - lag - gang.ending_since > EXIT_SECONDS:
        for index, rank in enumerate(gang.ranks):
            if gang.cause and not (rank.exited or rank.failed or rank.finished):
                blame(
                    update,
                    Cause(Reason.HOST_LOST, "Its agent does not answer.", update.now, False, rank=index),
                )
    elif not all(rank.exited for rank in gang.ranks):
        if gang.ending_since is None and (gang.order is Order.KILL or _finished(gang)):
            update.set_gang(ending_since=update.now)
        return
    gang = update.job.gang
    assert gang is not None
    has_lost_node = any(rank.node not in nodes for rank in gang.ranks)
    is_fresh = (
        gang.cause
        and gang.cause.code == Reason.HOST_LOST
        and update.now < gang.cause.time + NODE_NEWS_SECONDS
    )
    if has_lost_node or not is_fresh:
        ending = _conclude(update, gang, has_lost_node)
        if gang.action == "train":
            update.add(Mark(f"Attempt {update.job.attempt} has ended. {ending}"))


def refund_lost_node(update: Update, capacity: Capacity) -> None:
    """Gives the last retry back if the node that caused it turns out to have been lost."""
    recovery = update.job.recovery
    if recovery.retries and recovery.suspects and update.now - recovery.suspected_at < _LATE_NEWS_SECONDS:
        *earlier, last = recovery.suspects
        if last and all(node.id != last for node in capacity.nodes):
            update.set_recovery(retries=recovery.retries - 1, suspects=tuple(earlier))


def _order(update: Update, order: Order) -> None:
    gang = update.job.gang
    assert gang is not None
    if gang.order is not Order.KILL:
        update.set_gang(order=order if gang.started else Order.KILL)


def _conclude(update: Update, gang: Gang, has_lost_node: bool) -> str:
    """Returns why it ended."""
    update.set(gang=None)
    if gang.action == "train":
        update.released_at = gang.held_until(update.now)
        held = update.job.recovery.held_seconds + update.released_at - gang.launched_at
        update.set_recovery(held_seconds=held)
    was_stopping = update.job.state is State.STOPPING
    _decide_what_follows(update, gang, has_lost_node)
    if _is_done(gang):
        return f"The job has succeeded. {update.job.reason}".rstrip()
    if was_stopping and gang.cause is None:
        return f"It was stopped. {gang.stops_for[1]}".rstrip()
    return update.job.reason or (gang.cause.message if gang.cause else "")


def _decide_what_follows(update: Update, gang: Gang, has_lost_node: bool) -> None:
    job, cause = update.job, gang.cause
    if _is_done(gang) and has_ended_early(job):
        end(update, State.SUCCEEDED, Reason.ENDED_EARLY, why_it_ended(job))
    elif _is_done(gang):
        end(update, State.SUCCEEDED)
    elif cause is not None and cause.code not in FAULTS and not _is_too_small(update, gang):
        end(update, State.FAILED, cause.code, cause.message, cause.traceback)
    elif job.state is State.STOPPING:
        if cause is not None:
            end(
                update,
                State.STOPPED,
                cause.code,
                f"{cause.message} The job stopped without a new checkpoint.",
            )
        elif gang.order is Order.SAVE_AND_STOP and not _finished(gang):
            end(update, State.STOPPED, Reason.INTERRUPTED, "Its workers were gone before they could save.")
        else:
            end(update, State.STOPPED, *gang.stops_for)
    elif gang.action == "prepare" and _finished(gang):
        if job.resume and (refusal := nothing_to_train(job.spec, job.recovery.saved_step)):
            end(update, State.FAILED, FailureCode.BAD_INPUT, refusal)
            return
        update.set_recovery(full_spec=job.spec, full_plan=job.plan, retries=0, setbacks=0, last_restart=None)
        update.move(State.QUEUED)
    elif cause is not None and cause.code not in FAULTS:
        update.set_recovery(too_small=len(gang.ranks))
        _restart(update, gang, cause.code, f"It does not fit on {len(gang.ranks)} hosts, and needs more.")
    elif cause is not None:
        _after_fault(update, gang, cause, has_lost_node)
    elif _finished(gang) and job.waits_for_sweep:
        update.set_recovery(last_restart=None, last_nodes=tuple(rank.node for rank in gang.ranks))
        wait_for_sweep(update)
    elif gang.leaves_for:
        _restart(
            update,
            gang,
            *gang.leaves_for,
            is_setback=gang.leaves_for[0] == Reason.PREEMPTED and not _finished(gang),
        )
    elif _finished(gang) and job.run and job.run.rungs and 0 < job.run.first_step == gang.first_step:
        update.move(State.QUEUED)  # It was told a rung before anyone knew at which step it starts.
    elif has_lost_node and job.state is State.STARTING and gang.order is Order.RUN:
        # Ray is slow to give up a node that was cut off, so the next attempt may be placed on it.
        why = f"A node of attempt {job.attempt} left before its workers had started."
        _restart(update, gang, Reason.HOST_LOST, why, is_setback=True)
    else:
        why = "was interrupted, and saved first" if _finished(gang) else "was interrupted"
        is_gone = gang.order is Order.RUN and not _finished(gang)
        _restart(update, gang, Reason.INTERRUPTED, f"Attempt {job.attempt} {why}.", is_setback=is_gone)


def _after_fault(update: Update, gang: Gang, cause: Cause, has_lost_node: bool) -> None:
    if gang.leaves_for and gang.leaves_for[0] == Reason.PREEMPTED:
        why = f"{gang.leaves_for[1]} The workers were gone before they could save."
        _restart(update, gang, Reason.PREEMPTED, why, is_setback=True)
        return
    if has_lost_node:
        _restart(update, gang, cause.code, cause.message, is_setback=True)
        return
    retries, most = update.job.recovery.retries, update.job.spec["recovery"]["max_retries"]
    suspects = update.job.recovery.suspects if retries else ()
    node = gang.ranks[cause.rank].node if cause.rank is not None and cause.code != FailureCode.STORAGE else ""
    # A job that has fled one node and fails on the next is itself the cause.
    if node and not any(other not in ("", node) and suspects.count(other) > 1 for other in suspects):
        update.blamed.append(node)
    update.set_recovery(suspects=(*suspects[-100:], node), suspected_at=update.now)
    if retries >= most:
        spent = f" All {most} retries made no progress (recovery.max_retries)." if most else ""
        end(update, State.FAILED, cause.code, cause.message + spent)
    else:
        update.set_recovery(retries=retries + 1)
        _restart(update, gang, cause.code, f"{cause.message} Retry {retries + 1} of {most}.", is_setback=True)


def _restart(update: Update, gang: Gang, code: str, why: str, is_setback: bool = False) -> None:
    """After a first setback the job goes on at once. Storage gets longer to come back."""
    setbacks, pause = update.job.recovery.setbacks, 0.0
    if is_setback:
        power = min(setbacks, 10)
        pause = 10.0 * 3**power if code == FailureCode.STORAGE else 2.0**power if setbacks else 0.0
        pause = min(pause, _LONGEST_PAUSE_SECONDS)
    update.set_recovery(setbacks=setbacks + is_setback, not_before=update.now + pause, can_grow_since=None)
    after = f" in {pause:g} s" if pause else ""
    if gang.action != "train":
        if is_setback and code != Reason.INTERRUPTED:
            update.move(State.PREPARING, code, f"{why} It is prepared again{after}.")
        return
    update.set_recovery(last_restart=(code, why), last_nodes=tuple(rank.node for rank in gang.ranks))
    update.move(State.RESTARTING, code, f"{why} {_next_start(update.job, gang)}{after}.")


def _next_start(job: Job, gang: Gang) -> str:
    if job.is_script:
        return "The script runs again from the start"
    if job.from_step is not None:
        return f"The job goes on from its checkpoint at step {job.from_step}"
    if job.recovery.saved_step:
        return "The job goes on from its newest checkpoint"
    if not gang.started:  # Its directory may hold an earlier job's checkpoints.
        return "The job starts again"
    source = "checkpoint.start_from" if job.source else "step 0"
    return f"The job has no checkpoint yet, so it starts again from {source}"


def _is_too_small(update: Update, gang: Gang) -> bool:
    assert gang.cause is not None
    is_memory = gang.cause.code in (FailureCode.DOES_NOT_FIT, FailureCode.OUT_OF_MEMORY)
    return is_memory and gang.action == "train" and update.job.is_shrunk


def _is_done(gang: Gang) -> bool:
    return gang.action == "train" and _finished(gang) and not gang.steps_remain


def _finished(gang: Gang) -> bool:
    return all(rank.finished for rank in gang.ranks)
