"""The order of the jobs that hold or want hosts.

Jobs within their owner's quota go first, then higher priorities, then the owner who has used less lately.
Use changes all the time, so it only decides whose turn comes next. From then on a job keeps its place.
"""

import collections
import math
from collections.abc import Sequence

from meshwright_service.scheduler.elastic import sizes_of
from meshwright_service.scheduler.placement import Demand
from meshwright_service.scheduler.shares import Claim, Quota, Seniority, Shares
from meshwright_service.store import WAITING, Job, Order, RecentUse

Standing = tuple[bool, int, float, float, int]
"""Sorts jobs: whether it borrows, its priority negated, its turn, its owner's use, and its age."""


class Place:
    """A job in the line."""

    __slots__ = ("account", "age", "job", "priority", "seniority", "sizes", "turns")

    def __init__(self, job: Job, age: int) -> None:
        self.job, self.age, self.priority, self.sizes = job, age, job.priority, sizes_of(job)
        self.account = (job.owner, self.sizes[0].accelerator == "cpu")
        """A quota holds for accelerators and for `cpu` hosts separately."""
        self.turns = job.recovery.turns
        # A running script cannot give its hosts back, so the quota covers it first.
        self.seniority: Seniority = (not (job.gang and job.is_script), -self.priority, age)

    @property
    def is_leaving(self) -> bool:
        return self.job.gang is not None and self.job.gang.order is not Order.RUN

    def claim(self, hosts: int) -> Claim:
        return Claim(self.seniority, tuple(size.chips for size in self.sizes if size.hosts <= hosts))


class Line:
    def __init__(self, jobs: Sequence[Job], shares: Shares, now: float) -> None:
        """`jobs` are the live ones, oldest first."""
        self.places: list[Place] = []
        self.errors: dict[int, Exception] = {}
        """By their index, the jobs whose resources cannot be read."""
        for age, job in enumerate(jobs):
            if (job.state in WAITING and not job.waits_for_sweep) or job.ranks:
                try:
                    self.places.append(Place(job, age))
                except Exception as error:
                    self.errors[age] = error
        self.holders = [place for place in self.places if place.job.gang]
        accounts = {place.account for place in self.places}
        use = {account: shares.use.get(account, RecentUse()) for account in accounts}
        claims = collections.defaultdict(list)
        for place in self.holders:
            assert place.job.gang is not None
            use[place.account] = use[place.account].plus(place.job.chips, place.job.gang.launched_at, now)
            claims[place.account].append(place.claim(len(place.job.ranks)))
        self.quotas = {account: Quota(shares.quota_of(account[0]), claims[account]) for account in accounts}
        self._use = {account: used.at(now) for account, used in use.items()}
        # Idle chips are lent in proportion to the quotas.
        self._use_for_quota = {key: used / max(self.quotas[key].limit, 1) for key, used in self._use.items()}
        self._last_turn = max([now, *(turn for place in self.places for turn in place.turns if turn)])
        self.has_one_owner = len({owner for owner, _ in accounts}) == 1
        if self.has_one_owner:  # Their use is the same, so each job's turn came when it was submitted.
            for place in self.places:
                place.turns = (place.job.queued_at, place.job.queued_at)

    def standing(self, place: Place, borrows: bool) -> Standing:
        if (turn := place.turns[borrows]) is not None:
            return borrows, -place.priority, turn, 0.0, place.age
        use = self._use_for_quota if borrows else self._use
        return borrows, -place.priority, math.inf, use[place.account], place.age

    def give_turn(self, place: Place, borrows: bool) -> None:
        if place.turns[borrows] is None:
            self._last_turn = turn = math.nextafter(self._last_turn, math.inf)
            place.turns = (place.turns[0], turn) if borrows else (turn, place.turns[1])

    def is_ahead(self, place: Place, other: Place, borrows: bool) -> bool:
        """Whether the turn of `place` has come, and before that of its equal `other`."""
        is_sooner = self.standing(place, borrows) < self.standing(other, borrows)
        return is_sooner and place.turns[borrows] is not None

    def sizes_within(self, place: Place) -> tuple[Demand, ...]:
        """Those that its owner's quota covers, largest first."""
        room, sizes = self.quotas[place.account].room_for(place.seniority), place.sizes
        if sizes[0].chips <= room:
            return sizes
        return tuple(size for size in sizes if size.chips <= room) if len(sizes) > 1 else ()

    def borrows(self, place: Place) -> bool:
        """Whether the quota fails to cover what the job holds, or else the least that it needs."""
        chips = place.job.chips if place.job.gang else place.sizes[-1].chips
        return chips > self.quotas[place.account].room_for(place.seniority)

    def in_order(self) -> list[Place]:
        return sorted(self.places, key=lambda place: self.standing(place, self.borrows(place)))
