"""The order of the jobs that hold or want hosts.

Jobs within their owner's quota go first, then higher priorities, then the owner who has used less lately,
relative to their quota. Use changes all the time, so it only decides whose turn comes next. From then on a
job keeps its place.
"""

import bisect
import collections
import heapq
import math
from collections.abc import Iterable, Iterator, Sequence

from meshwright_service.scheduler.elastic import sizes_of
from meshwright_service.scheduler.placement import Demand
from meshwright_service.scheduler.shares import Claim, Quota, Seniority, Shares
from meshwright_service.store import WAITING, Job, Order, RecentUse

Account = tuple[str, bool]
"""An owner, and whether the hosts are `cpu` hosts. A quota holds for those and for chips separately."""
Standing = tuple[bool, int, float, float, int]
"""Sorts jobs: whether it borrows, its priority negated, its turn, its owner's use, and its age."""

_NO_TURNS = (None, None)


class Place:
    """A job in the line."""

    def __init__(self, job: Job, age: int, sizes: tuple[Demand, ...], followers: list[int]) -> None:
        self.job, self.age, self.sizes, self.followers = job, age, sizes, followers
        """The followers are the ages of the later waiting jobs that ask for just the same, in order.

        None of them can start before this job does, so a pass need not try each job of a long queue.
        """
        self.priority, self.is_script, self.turns = job.priority, job.is_script, job.recovery.turns
        self.account: Account = (job.owner, sizes[0].accelerator == "cpu")
        self.is_leaving = job.gang is not None and job.gang.order is not Order.RUN
        # A running script cannot give its hosts back, so the quota covers it first.
        self.seniority: Seniority = (not (job.gang and self.is_script), -self.priority, age)

    def claim(self, hosts: int) -> Claim:
        return Claim(self.seniority, tuple([size.chips for size in self.sizes if size.hosts <= hosts]))


class Line:
    def __init__(self, jobs: Sequence[Job], shares: Shares, now: float) -> None:
        """`jobs` are the live ones, oldest first."""
        self.jobs = jobs
        self.places: list[Place] = []
        """Of all but the followers."""
        self.errors: dict[int, Exception] = {}
        """By their index, the jobs whose resources cannot be read."""
        self._gather(now)
        self.holders = [place for place in self.places if place.job.gang]
        self.holders_of: dict[Account, list[Place]] = collections.defaultdict(list)
        self.count_waiting = sum(1 + len(place.followers) for place in self.places) - len(self.holders)
        accounts = {place.account for place in self.places}
        use = {account: shares.use.get(account, RecentUse()).at(now) for account in accounts}
        claims = collections.defaultdict(list)
        for place in self.holders:
            job = place.job
            assert job.gang is not None
            self.holders_of[place.account].append(place)
            use[place.account] += RecentUse.of(job.chips, now - job.gang.launched_at)
            claims[place.account].append(place.claim(len(job.gang.ranks)))
        self.quotas = {account: Quota(shares.quota_of(account[0]), claims[account]) for account in accounts}
        # Use counts relative to the quota, or the largest quota would bear all the waiting for whole nodes.
        # A user with no quota counts as having the largest.
        largest = max([1, *(quota for quota in shares.quotas.values() if quota)])
        self._use = {key: used / min(max(self.quotas[key].limit, 1), largest) for key, used in use.items()}
        self._last_turn = max([now, *(turn for place in self.places for turn in place.turns if turn)])
        self.has_one_owner = len({owner for owner, _ in accounts}) == 1
        if self.has_one_owner:  # Their use is the same, so each job's turn came when it was submitted.
            for place in self.places:
                place.turns = (place.job.queued_at, place.job.queued_at)

    def _gather(self, now: float) -> None:
        followers_of: dict[str | None, list[int]] = {}
        for age, job in enumerate(self.jobs):
            try:
                if job.gang:
                    if job.ranks:
                        self.places.append(Place(job, age, sizes_of(job), []))
                elif job.state in WAITING and not (job.run and job.waits_for_sweep):
                    is_plain = job.recovery.turns == _NO_TURNS and job.recovery.not_before <= now
                    if is_plain and (followers := followers_of.get(job.request)) is not None:
                        followers.append(age)
                        continue
                    self.places.append(place := Place(job, age, sizes_of(job), []))
                    if is_plain:
                        followers_of[job.request] = place.followers
            except Exception as error:
                self.errors[age] = error

    def follower(self, place: Place, skip: int = 0) -> Place | None:
        """The job's next follower after `skip` of them, which has the rest as its own."""
        if skip >= len(place.followers):
            return None
        return self._place_at(place.followers[skip], place.sizes, place.followers[skip + 1 :])

    def _place_at(self, age: int, sizes: tuple[Demand, ...], followers: list[int]) -> Place:
        place = Place(self.jobs[age], age, sizes, followers)
        if self.has_one_owner:
            place.turns = (place.job.queued_at, place.job.queued_at)
        return place

    def hold(self, place: Place, job: Job) -> None:
        """Notes that a waiting job has been given hosts."""
        place.job = job
        self.holders.append(place)
        self.holders_of[place.account].append(place)

    def standing(self, place: Place, borrows: bool) -> Standing:
        if (turn := place.turns[borrows]) is not None:
            return borrows, -place.priority, turn, 0.0, place.age
        return borrows, -place.priority, math.inf, self._use[place.account], place.age

    def give_turn(self, place: Place, borrows: bool) -> None:
        if place.turns[borrows] is None:
            self._last_turn = turn = math.nextafter(self._last_turn, math.inf)
            place.turns = (place.turns[0], turn) if borrows else (turn, place.turns[1])

    def behind(self, place: Place, equals: Iterable[Place], borrows: bool) -> set[Place]:
        """Those whose turn did not come before the job's. There are none while its own has not come."""
        if place.turns[borrows] is None:
            return set()
        own = self.standing(place, borrows)
        return {other for other in equals if own < self.standing(other, borrows)}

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

    def count_covered(self, place: Place) -> int:
        """How many of the job's followers need not borrow. They are the first ones."""
        quota, chips = self.quotas[place.account], place.sizes[-1].chips
        return bisect.bisect_left(
            place.followers, True, key=lambda age: chips > quota.room_for((True, -place.priority, age))
        )

    def in_order(self) -> Iterator[Place]:
        """Every job, each with a place of its own."""

        def with_followers(place: Place) -> Iterator[Place]:
            yield place
            yield from (self._place_at(age, place.sizes, []) for age in place.followers)

        return heapq.merge(*map(with_followers, self.places), key=self.present_standing)

    def present_standing(self, place: Place) -> Standing:
        return self.standing(place, self.borrows(place))
