"""What a gang is told next, and what its end means for its job."""

from meshwright_service.scheduler.reasons import Reason
from meshwright_service.store import Gang, Order, State, Update

EXIT_SECONDS = 30.0
"""How long workers that are done, or killed, get to exit and hand over their last lines."""


def request_stop(update: Update, now: bool) -> None:
    """Has the job save and stop. With `now`, or with nothing to save yet, its workers are killed."""
    if update.job.gang is not None:
        update.move(State.STOPPING)
        _order(update, Order.KILL if now else Order.SAVE_AND_STOP)
    elif not update.job.state.ended:
        update.move(State.STOPPED)


def advance(update: Update, draining: bool) -> None:
    """`draining` means that the cluster is about to end, so every job should save."""
    assert update.job.gang is not None
    if update.job.gang.cause is not None:
        _order(update, Order.KILL)  # The other ranks would wait for the failed one for ever.
    elif draining:
        _order(update, Order.SAVE_AND_STOP)
    gang = update.job.gang
    overdue = gang.ending_since is not None and update.now - gang.ending_since > EXIT_SECONDS
    if overdue or all(rank.exited for rank in gang.ranks):
        _conclude(update, gang)
    elif gang.ending_since is None and (gang.order is Order.KILL or _finished(gang)):
        update.set_gang(ending_since=update.now)


def _order(update: Update, order: Order) -> None:
    gang = update.job.gang
    assert gang is not None
    if gang.order is not Order.KILL:
        update.set_gang(order=order if gang.started else Order.KILL)


def _conclude(update: Update, gang: Gang) -> None:
    update.set(gang=None)
    stopping = update.job.state is State.STOPPING
    if gang.action == "train" and _finished(gang) and not gang.steps_remain:
        update.move(State.SUCCEEDED)
    elif gang.cause is not None:
        update.move(State.FAILED, gang.cause.code, gang.cause.message, gang.cause.traceback)
    elif stopping and gang.order is Order.SAVE_AND_STOP and not _finished(gang):
        update.move(State.STOPPED, Reason.INTERRUPTED, "Its workers were gone before they could save.")
    elif stopping:
        update.move(State.STOPPED)
    elif gang.action == "train" and update.job.is_script:
        reason = f"Attempt {update.job.attempt} was interrupted. The script runs again from the start."
        update.move(State.RESTARTING, Reason.INTERRUPTED, reason)
    elif gang.action == "train":
        why = "was interrupted, and saved first" if _finished(gang) else "lost its workers"
        reason = f"Attempt {update.job.attempt} {why}. The job goes on from its newest checkpoint."
        update.move(State.RESTARTING, Reason.INTERRUPTED, reason)
    elif _finished(gang):
        update.move(State.QUEUED)


def _finished(gang: Gang) -> bool:
    return all(rank.finished for rank in gang.ranks)
