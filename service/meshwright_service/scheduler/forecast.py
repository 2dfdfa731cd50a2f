"""What holds each waiting job, about when it will start, and whom a new job would displace."""

import collections
import dataclasses
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from meshwright_service.cluster import Capacity
from meshwright_service.scheduler.changes import Changes
from meshwright_service.scheduler.life_cycle import seconds_left
from meshwright_service.scheduler.line import Line, Place
from meshwright_service.scheduler.placement import Demand
from meshwright_service.scheduler.queue import admit
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.scheduler.shares import Shares
from meshwright_service.store import WAITING, Job, State

_LONGEST_SECONDS = 10 * 365 * 86_400


class HeldBy(StrEnum):
    HOSTS = "hosts"
    QUOTA = "quota"
    PRIORITY = "priority"
    USE = "use"
    AGE = "age"
    SWEEP = "sweep"


_WHY = {
    HeldBy.HOSTS: "It is next in line.",
    HeldBy.QUOTA: "Its owner's quota has no room for it.",
    HeldBy.PRIORITY: "Jobs of a higher priority go first.",
    HeldBy.USE: "Users who have used less lately go first.",
    HeldBy.AGE: "Earlier jobs go first.",
    HeldBy.SWEEP: "It waits for other runs of its sweep.",
}


@dataclass(frozen=True)
class Wait:
    held_by: HeldBy
    start: float | None = None
    """None if that depends on a job whose length is not known, or on nodes that have yet to join."""

    @property
    def why(self) -> str:
        return _WHY[self.held_by]


class _Pool:
    """Chips, by when they come free. Which node they are on is left out of account."""

    def __init__(self, chips: float, now: float) -> None:
        self._chips, self._free = chips, [(now, chips)]

    def take(self, chips: int, seconds: float) -> float:
        """Returns when so many are free, and holds them from then."""
        if chips > self._chips:
            return math.inf
        found, start = 0.0, 0.0
        while found < chips:
            start, count = heapq.heappop(self._free)
            found += count
        if found > chips:
            heapq.heappush(self._free, (start, found - chips))
        heapq.heappush(self._free, (start + seconds, chips))
        return start


def forecast(jobs: Sequence[Job], capacity: Capacity, shares: Shares, now: float) -> dict[str, Wait]:
    """By id, in the order of the line. It supposes that no other job comes, and that none ends early."""
    line, waits = Line(jobs, shares, now), dict[str, Wait]()
    paces = {job.run.sweep: job.step_seconds for job in jobs if job.run and job.step_seconds}
    kinds = _Kinds(capacity)
    pools = collections.defaultdict(lambda: _Pool(0, now), {k: _Pool(n, now) for k, n in kinds.chips.items()})
    quotas = {key: _Pool(quota.limit, now) for key, quota in line.quotas.items() if quota.limit < math.inf}
    first: dict[str, Place] = {}
    youngest: dict[str, Place] = {}
    for place in sorted(line.in_order(), key=lambda place: place.seniority[0]):
        job, kind = place.job, kinds.of(place)
        chips, seconds = job.chips or place.sizes[-1].chips, _seconds_to_run(job, paces, now)
        start = pools[kind].take(chips, seconds)
        if place.account in quotas and (covered := quotas[place.account].take(chips, seconds)) > now:
            # It starts when it can borrow, or when its owner's other jobs have ended.
            start = max(start, covered) if job.is_script else min(start, covered)
        if job.gang:
            continue
        ahead, passer = first.setdefault(kind, place), youngest.get(kind, place)
        if line.borrows(place):
            held_by = HeldBy.QUOTA
        elif ahead is place:
            held_by = HeldBy.HOSTS
        elif ahead.priority > place.priority:
            held_by = HeldBy.PRIORITY
        else:
            held_by = HeldBy.USE if passer.age > place.age else HeldBy.AGE
        youngest[kind] = passer if passer.age > place.age else place
        is_known = start < now + _LONGEST_SECONDS and job.reason_code != Reason.CLUSTER_TOO_SMALL
        waits[job.id] = Wait(held_by, max(start, job.recovery.not_before) if is_known else None)
    return waits | {
        job.id: Wait(HeldBy.SWEEP) for job in jobs if job.state in WAITING and job.waits_for_sweep
    }


def displaced_by(job: Job, jobs: Sequence[Job], capacity: Capacity, shares: Shares, now: float) -> list[Job]:
    """The running `jobs` that would be asked to leave if `job` were prepared and joined the line now."""
    # A waiting job whose turn has not come is in no one's way.
    others = [
        each for each in jobs if each.ranks or (each.state in WAITING and each.recovery.turns != (None, None))
    ]
    newcomer = dataclasses.replace(job, state=State.QUEUED, gang=None, queued_at=now, run=None)
    admit(changes := Changes([*others, newcomer], now), capacity, shares)
    gangs = ((update.job, update.job.gang) for update in changes.made())
    return [each for each, gang in gangs if gang and gang.leaves_for and job.id in gang.leaves_for[1]]


class _Kinds:
    """The cluster's chips by their name. A job for any GPU is counted on the commonest kind."""

    def __init__(self, capacity: Capacity) -> None:
        self._nodes = {node.id: node for node in capacity.nodes if not node.draining}
        self.chips = collections.Counter[str]()
        for node in self._nodes.values():
            self.chips["cpu"] += node.cpus
            self.chips[node.accelerator] += node.chips
        self._wanted: dict[Demand, str] = {}

    def of(self, place: Place) -> str:
        size, ranks = place.sizes[0], place.job.ranks
        if size.platform == "cpu":
            return "cpu"
        if ranks and ranks[0].node in self._nodes:
            return self._nodes[ranks[0].node].accelerator
        if size not in self._wanted:
            names = (node.accelerator for node in self._nodes.values() if node.chips and size.accepts(node))
            self._wanted[size] = max(names, key=self.chips.__getitem__, default="")
        return self._wanted[size]


def _seconds_to_run(job: Job, paces: dict[str, float], now: float) -> float:
    """By its last logged step, or that of another run in its sweep, or its plan."""
    each = job.step_seconds or (job.run and paces.get(job.run.sweep)) or (job.plan and job.plan.step_seconds)
    steps = max((job.until_step or job.total_steps) - job.step, 0)
    return max(min(steps * each if each and not job.is_script else math.inf, seconds_left(job, now)), 0)
