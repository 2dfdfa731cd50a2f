"""Gives hosts to the jobs that wait, in the order of `line`.

A job may take any hosts that are free. A job that is ahead of it takes them back, through a checkpoint, once
that lets it start. So gaps are filled, and no job whose turn has come waits for one that is behind it.
"""

import heapq
import math
from collections.abc import Sequence

from meshwright.events import Notice
from meshwright.hardware import Platform
from meshwright_service.cluster import Capacity
from meshwright_service.scheduler import waiting
from meshwright_service.scheduler.changes import Changes
from meshwright_service.scheduler.elastic import find_sizes, spec_at
from meshwright_service.scheduler.ending import alone, end, fail_alone
from meshwright_service.scheduler.life_cycle import ask_to_leave, give_gang, wait_for_sweep
from meshwright_service.scheduler.line import Line, Place
from meshwright_service.scheduler.placement import Demand, shortage
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.scheduler.room import Room, Victim
from meshwright_service.scheduler.shares import Shares
from meshwright_service.scheduler.victims import Found, Search
from meshwright_service.scheduler.waiting import Refusal
from meshwright_service.store import WAITING, Mark, Rank, State, Update

GROW_SECONDS = 10.0
"""How long more hosts must stay free before a job restarts to use them. They tend to come in batches."""

# Hosts are kept for a job through this much of its back-off.
_HOLD_SECONDS = 30.0


def admit(changes: Changes, capacity: Capacity, shares: Shares) -> None:
    for age, job in enumerate(changes.jobs()):
        if job.run and job.state in WAITING and job.waits_for_sweep:
            wait_for_sweep(changes[age])
        elif job.is_elastic and (job.state in WAITING or (job.state is State.RUNNING and job.is_shrunk)):
            with alone(update := changes[age]):
                find_sizes(update, capacity.nodes)
    line = Line(changes.jobs(), shares, changes.now)
    for age, error in line.errors.items():
        fail_alone(changes[age], error)
    room = Room(capacity.nodes, (rank for place in line.holders for rank in place.job.ranks))
    places, contested = line.places, set[Platform]()
    for borrowing in (False, True):
        places = _Round(changes, capacity, line, room, contested, borrowing).run(places)


class _Round:
    """The first round is of the jobs that quotas cover, and the second of those that borrow."""

    def __init__(
        self,
        changes: Changes,
        capacity: Capacity,
        line: Line,
        room: Room,
        contested: set[Platform],
        borrowing: bool,
    ) -> None:
        """`contested` gains the platforms for which a job waits."""
        self._changes, self._capacity, self._line, self._room = changes, capacity, line, room
        self._contested, self._borrowing = contested, borrowing
        self._search = Search(line, room, borrowing)
        self._blocked: set[tuple[object, ...]] = set()
        self._closed: set[tuple[str, int]] = set()
        """By accelerator and priority, where a job's turn has come and it still waits."""

    def run(self, places: Sequence[Place]) -> list[Place]:
        """Returns the places that are left to the next round."""
        line, left, refused = self._line, [], []
        heap = [(line.standing(place, self._borrowing), place) for place in places]
        heapq.heapify(heap)
        while heap:
            _, place = heapq.heappop(heap)
            update = self._changes[place.age]
            try:
                if self._borrowing and place.job.recovery.turns[0] is not None and line.borrows(place):
                    self._drop_turn(place, update)
                if place.job.gang:
                    if not self._keep(place, update):
                        left.append(place)
                    continue
                if not (sizes := self._sizes(place)):
                    left.append(place)
                    continue
                if refusal := self._serve(place, update, sizes):
                    refused.append((place, refusal))
                    continue
            except Exception as error:
                fail_alone(update, error, place.job)
            if follower := line.follower(place):
                heapq.heappush(heap, (line.standing(follower, self._borrowing), follower))
        for place, refusal in refused:
            # Its followers would be refused for the same reason, but for those that must borrow.
            count = len(place.followers) if self._borrowing else line.count_covered(place)
            self._tell([place.age, *place.followers[:count]], refusal)
            if follower := line.follower(place, count):
                left.append(follower)
        return left

    def _tell(self, ages: Sequence[int], refusal: Refusal) -> None:
        jobs, refused = self._line.jobs, self._capacity.refused
        for age in ages:
            job = jobs[age]
            if job.reason != refusal.reason or job.id in refused:  # In a long queue, most have been told.
                waiting.say(self._changes[age], refusal, self._capacity)

    def _sizes(self, place: Place) -> tuple[Demand, ...]:
        return place.sizes if self._borrowing else self._line.sizes_within(place)

    def _keep(self, place: Place, update: Update) -> bool:
        """For a job that holds hosts. Returns False if it is left to the next round."""
        borrows = self._line.borrows(place)
        if borrows == self._borrowing and self._is_open(place) and not place.is_leaving:
            self._give_turn(place, update)
        if borrows and not self._borrowing:
            return False
        if not (place.job.state is State.RUNNING and place.job.is_shrunk):
            return True
        sizes = self._sizes(place)
        larger = [size for size in sizes if size.hosts > len(place.job.ranks)]
        found = self._search.find(place, larger, is_growing=True)
        if found is None and sizes != place.sizes:
            return False
        self._grow(place, update, found)
        return True

    def _serve(self, place: Place, update: Update, sizes: tuple[Demand, ...]) -> Refusal | None:
        """Starts a waiting job, or gathers hosts for it, or returns why neither can be done."""
        job, least = place.job, sizes[-1]
        nodes, lack = self._room.usable(least)
        is_resting = update.now < job.recovery.not_before - _HOLD_SECONDS
        if job.state is State.RESTARTING and (lack or is_resting):
            self._contested.add(least.platform)  # Or a script would take the hosts that it has left.
        if lack:
            return self._lack(place, update, lack)
        if is_resting:
            return None
        # A script cannot save, so it could not give its hosts back.
        if place.is_script and (self._borrowing or least.platform in self._contested):
            return self._refusal(place)
        if (found := self._find_in_turn(place, update, sizes)) is None:
            refusal = self._refusal(place)
            self._contested.add(least.platform)
            return refusal
        size, ranks, victims = found
        is_due = update.now >= job.recovery.not_before
        # An elastic job grows past its quota only once the others have been served, unless none waits.
        has_grown = job.recovery.last_restart and job.recovery.last_restart[0] == Reason.GROWING
        may_borrow = (self._line.count_waiting == 1 or has_grown) and not victims
        spare = [each for each in place.sizes if each not in sizes and may_borrow]
        for each in [*spare, size] if is_due else ():
            if free := self._room.place(each, nodes, last=job.recovery.last_nodes):
                _start(update, each, place.sizes[0], free)
                self._line.hold(place, update.job)
                self._promise(place, each, free)
                return None
        self._promise(place, size, ranks)
        self._contested.add(least.platform)
        for victim in victims:
            self._displace(victim, place)
        if is_due:
            waiting.say(update, waiting.being_left(size), self._capacity)
        return None

    def _find_in_turn(self, place: Place, update: Update, sizes: tuple[Demand, ...]) -> Found | None:
        """Gives the job its turn if that has come. No later turn comes while it waits for its equals."""
        turns, is_open = place.turns, self._is_open(place)
        if is_open:
            self._line.give_turn(place, self._borrowing)
        # Later jobs can displace no more than this one, but for their owner's own.
        has_quota = not self._borrowing and self._line.quotas[place.account].limit < math.inf
        key = (sizes, has_quota and place.account, place.turns[self._borrowing] is None)
        if (found := None if key in self._blocked else self._search.find(place, sizes)) is None:
            self._blocked.add(key)
            if is_open and not self._search.is_reachable(place, sizes[-1]):
                place.turns = turns
                return None
            self._closed.add((sizes[0].accelerator, place.priority))
        if is_open:
            self._give_turn(place, update)
        return found

    def _is_open(self, place: Place) -> bool:
        return (place.sizes[0].accelerator, place.priority) not in self._closed

    def _give_turn(self, place: Place, update: Update) -> None:
        self._line.give_turn(place, self._borrowing)
        if update.job.recovery.turns != place.turns:
            update.set_recovery(turns=place.turns)
            place.job = update.job

    def _drop_turn(self, place: Place, update: Update) -> None:
        """With a turn from before it borrowed, it could take room in the quota ahead of a more senior job."""
        if not self._line.has_one_owner:
            place.turns = (None, place.turns[1])
            update.set_recovery(turns=place.turns)
            place.job = update.job

    def _promise(self, place: Place, size: Demand, ranks: Sequence[Rank]) -> None:
        self._room.take(ranks)
        self._line.quotas[place.account] = self._line.quotas[place.account].plus(place.claim(size.hosts))

    def _displace(self, victim: Victim, by: Place) -> None:
        place, update = victim.place, self._changes[victim.place.age]
        what = "back the hosts that it had borrowed" if victim.borrows > self._borrowing else "its hosts"
        ask_to_leave(update, Reason.DISPLACED, f"Job {by.job.id} is ahead of it, and took {what}.")
        place.job, place.is_leaving = update.job, True
        if victim.borrows:
            self._drop_turn(place, update)

    def _grow(self, place: Place, update: Update, found: Found | None) -> None:
        since = update.job.recovery.can_grow_since
        update.set_recovery(can_grow_since=None if found is None else update.now if since is None else since)
        if found is not None:
            more = list(found.ranks)
            for held in update.job.ranks:
                more = _without_one_on(held.node, more)
            self._promise(place, found.size, more)
            if since is not None and update.now - since >= GROW_SECONDS:
                ask_to_leave(update, Reason.GROWING, "More hosts are free.")
                place.is_leaving = True
        place.job = update.job

    def _lack(self, place: Place, update: Update, lack: str) -> Refusal | None:
        # A cluster that cannot grow loses its node only when it ends, and then it is started again.
        everything = self._capacity.nodes
        if not self._capacity.can_grow and everything and shortage(place.sizes[-1], everything):
            end(update, State.FAILED, Reason.CLUSTER_TOO_SMALL, lack)
            return None
        # No node is added for a job that would borrow it.
        return self._refusal(place) if self._borrowing else waiting.too_small(lack)

    def _refusal(self, place: Place) -> Refusal:
        least = place.sizes[-1]
        if self._borrowing:
            quota = self._line.quotas[place.account].limit
            refusal = waiting.over_quota(least, place.job.owner, quota, place.is_script)
        else:
            refusal = waiting.not_free(least, least.platform in self._contested)
        return refusal.beside_avoided(self._room.count_avoided(least))


def _start(update: Update, size: Demand, full: Demand, ranks: tuple[Rank, ...]) -> None:
    job = update.job
    update.set(attempt=job.attempt + 1, spec=spec_at(job, size))
    if job.is_shrunk or update.job.is_shrunk:
        update.set(plan=None if update.job.is_shrunk else job.recovery.full_plan)
    update.set_recovery(last_nodes=())
    give_gang(update, "train", ranks)
    update.move(State.STARTING, *job.recovery.last_restart or ())
    update.add(Mark(f"Attempt {update.job.attempt} starts on {size}."))
    if update.job.is_shrunk:
        update.add(Notice(f"It runs on {size}, of {full}, until more are free."))


def _without_one_on(node: str, ranks: list[Rank]) -> list[Rank]:
    found = next((index for index, rank in enumerate(ranks) if rank.node == node), len(ranks))
    return ranks[:found] + ranks[found + 1 :]
