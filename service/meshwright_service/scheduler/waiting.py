"""What a job says while it waits. It must seldom change, since each change is stored for every job."""

import functools
from typing import NamedTuple

from meshwright_service.cluster import Capacity
from meshwright_service.scheduler.placement import Demand
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.store import State, Update


class Refusal(NamedTuple):
    """Why a job gets no hosts in this pass."""

    code: Reason
    reason: str

    def beside_avoided(self, nodes: int) -> "Refusal":
        if not nodes:
            return self
        return Refusal(self.code, f"{self.reason} Nodes that are avoided after faults: {nodes}.")


@functools.lru_cache(maxsize=4096)
def not_free(size: Demand, is_behind: bool) -> Refusal:
    if is_behind:
        return Refusal(Reason.WAITING_IN_LINE, f"It waits for {size} to be free, behind other jobs.")
    return Refusal(Reason.WAITING_FOR_HOSTS, f"It waits for {size} to be free.")


def being_left(size: Demand) -> Refusal:
    return Refusal(Reason.WAITING_FOR_HOSTS, f"It waits for {size}, which other jobs are leaving.")


@functools.lru_cache(maxsize=4096)
def over_quota(size: Demand, owner: str, quota: float, is_script: bool) -> Refusal:
    if not is_script:
        how = f"It waits to borrow {size}"
    elif size.chips > quota:
        how = "A script cannot borrow, so it waits for a larger quota"
    else:
        how = "A script cannot borrow, so it waits for their other jobs to end"
    return Refusal(Reason.OVER_QUOTA, f"It would take {owner} past their quota of {quota}. {how}.")


def too_small(lack: str) -> Refusal:
    return Refusal(Reason.CLUSTER_TOO_SMALL, f"{lack} It waits for nodes to join.")


def say(update: Update, refusal: Refusal, capacity: Capacity) -> None:
    """A job that waits to restart goes on saying why it left."""
    job, (code, reason) = update.job, refusal
    if job.id in capacity.refused and code is Reason.CLUSTER_TOO_SMALL:
        reason += " Ray's autoscaler cannot add them: check its node types' labels and limits."
    if job.recovery.last_restart and job.state is State.RESTARTING:
        cause, why = job.recovery.last_restart
        is_displaced = cause == Reason.DISPLACED and code != Reason.CLUSTER_TOO_SMALL
        code, reason = Reason.DISPLACED if is_displaced else code, f"{why} {reason}"
    update.move(job.state, code, reason)
