"""Gives hosts to the jobs that wait, in the order of `line`.

A job may take any hosts that are free. A job that is ahead of it takes them back, through a checkpoint, once
that lets it start. So gaps are filled, and no job whose turn has come waits for one that is behind it.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from meshwright.events import Notice
from meshwright.hardware import Platform
from meshwright_service.cluster import Capacity
from meshwright_service.scheduler.elastic import find_sizes, spec_at
from meshwright_service.scheduler.ending import alone, end, fail_alone
from meshwright_service.scheduler.life_cycle import ask_to_leave, give_gang, wait_for_sweep
from meshwright_service.scheduler.line import Line, Place
from meshwright_service.scheduler.placement import Demand, shortage
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.scheduler.room import Room, Victim
from meshwright_service.scheduler.shares import Shares
from meshwright_service.store import WAITING, Mark, Rank, State, Update

GROW_SECONDS = 10.0
"""How long more hosts must stay free before a job restarts to use them. They tend to come in batches."""

# Hosts are kept for a job through this much of its back-off.
_HOLD_SECONDS = 30.0


class _Found(NamedTuple):
    size: Demand
    ranks: tuple[Rank, ...]
    victims: list[Victim]


def admit(updates: Sequence[Update], capacity: Capacity, shares: Shares) -> None:
    """`updates` has every live job, oldest first."""
    for update in updates:
        job = update.job
        if job.state in WAITING and job.run and job.waits_for_sweep:
            wait_for_sweep(update)
        elif job.is_elastic and (job.state in WAITING or (job.state is State.RUNNING and job.is_shrunk)):
            with alone(update):
                find_sizes(update, capacity.nodes)
    if updates:
        _Pass(updates, capacity, shares).run()


class _Pass:
    def __init__(self, updates: Sequence[Update], capacity: Capacity, shares: Shares) -> None:
        self._updates, self._capacity = updates, capacity
        self._line = Line([update.job for update in updates], shares, updates[0].now)
        for age, error in self._line.errors.items():
            fail_alone(updates[age], error)
        self._room = Room(capacity.nodes, (rank for place in self._line.holders for rank in place.job.ranks))
        self._blocked: set[tuple[object, ...]] = set()
        self._contested: set[Platform] = set()
        self._closed: set[tuple[str, int]] = set()
        """By accelerator and priority, where a job's turn has come and it still waits."""
        self._unreachable: set[tuple[Demand, int]] = set()
        self._borrowing = False
        self._avoided = [node for node in capacity.nodes if node.avoided]
        self._is_alone = len(self._line.places) == len(self._line.holders) + 1

    def run(self) -> None:
        """Goes through the jobs that quotas cover, and then through those that borrow."""
        left = self._line.places
        for self._borrowing in (False, True):
            self._blocked, self._closed, self._unreachable = set(), set(), set()
            ordered = sorted(left, key=functools.partial(self._line.standing, borrows=self._borrowing))
            left = [place for place in ordered if not self._visit(place)]

    def _visit(self, place: Place) -> bool:
        """Returns False for a job that must borrow, and so is left to the second round."""
        update = self._updates[place.age]
        if self._borrowing and place.job.recovery.turns[0] is not None and self._line.borrows(place):
            self._drop_turn(place, update)
        try:
            if place.job.gang:
                return self._keep(place, update)
            if sizes := place.sizes if self._borrowing else self._line.sizes_within(place):
                self._serve(place, update, sizes)
            return bool(sizes)
        except Exception as error:
            fail_alone(update, error, place.job)
            return True

    def _keep(self, place: Place, update: Update) -> bool:
        borrows = self._line.borrows(place)
        if borrows == self._borrowing and self._is_open(place) and not place.is_leaving:
            self._give_turn(place, update)
        if borrows and not self._borrowing:
            return False
        if not (place.job.state is State.RUNNING and place.job.is_shrunk):
            return True
        sizes = place.sizes if self._borrowing else self._line.sizes_within(place)
        larger = [size for size in sizes if size.hosts > len(place.job.ranks)]
        found = self._find(place, larger, is_growing=True)
        if found is None and sizes != place.sizes:
            return False
        self._grow(place, update, found)
        return True

    def _serve(self, place: Place, update: Update, sizes: tuple[Demand, ...]) -> None:
        job, least = place.job, sizes[-1]
        nodes, lack = self._room.usable(least)
        is_resting = update.now < job.recovery.not_before - _HOLD_SECONDS
        if job.state is State.RESTARTING and (lack or is_resting):
            self._contested.add(least.platform)  # Or a script would take the hosts that it has left.
        if lack:
            self._lack(place, update, lack)
            return
        if is_resting:
            return
        # A script cannot save, so it could not give its hosts back.
        if job.is_script and (self._borrowing or least.platform in self._contested):
            self._wait(place, update)
            return
        if (found := self._find_in_turn(place, update, sizes)) is None:
            self._wait(place, update)
            self._contested.add(least.platform)
            return
        size, ranks, victims = found
        is_due = update.now >= job.recovery.not_before
        # An elastic job grows past its quota only once the others have been served, unless none waits.
        has_grown = job.recovery.last_restart and job.recovery.last_restart[0] == Reason.GROWING
        may_borrow = (self._is_alone or has_grown) and not victims
        spare = [each for each in place.sizes if each not in sizes and may_borrow]
        for each in [*spare, size] if is_due else ():
            if free := self._room.place(each, nodes, last=job.recovery.last_nodes):
                self._start(place, update, each, free)
                return
        self._promise(place, size, ranks)
        self._contested.add(least.platform)
        for victim in victims:
            self._displace(victim, place)
        if is_due:
            _say(update, Reason.WAITING_FOR_HOSTS, f"It waits for {size}, which other jobs are leaving.")

    def _find_in_turn(self, place: Place, update: Update, sizes: tuple[Demand, ...]) -> _Found | None:
        """Gives the job its turn if that has come. No later turn comes while it waits for its equals."""
        turns, is_open = place.turns, self._is_open(place)
        if is_open:
            self._line.give_turn(place, self._borrowing)
        # Later jobs can displace no more than this one, but for their owner's own.
        has_quota = not self._borrowing and self._line.quotas[place.account].limit < math.inf
        key = (sizes, has_quota and place.account, place.turns[self._borrowing] is None)
        if (found := None if key in self._blocked else self._find(place, sizes)) is None:
            self._blocked.add(key)
            if is_open and not self._is_reachable(place, sizes[-1]):
                place.turns = turns
                return None
            self._closed.add((sizes[0].accelerator, place.priority))
        if is_open:
            self._give_turn(place, update)
        return found

    def _find(self, place: Place, sizes: Sequence[Demand], is_growing: bool = False) -> _Found | None:
        """The largest size that the job is due, where it would go, and the jobs that must leave for it.

        A job displaces its equals only to get its least size, and grows past its quota only on idle hosts.
        """
        nodes, leaving = self._room.usable(place.sizes[-1])[0], self._leaving(place)
        for size in sizes:
            lower, equal = ([], []) if is_growing and self._borrowing else self._victims(place, size)
            behind = [victim for victim in equal if self._line.is_ahead(place, victim.place, self._borrowing)]
            needed = self._room.fewest(size, nodes, leaving, lower)
            if needed is None and size is sizes[-1] and behind and not is_growing:
                needed = self._room.fewest(size, nodes, leaving, self._merged(behind, lower))
            if needed is not None:
                ranks = self._room.place(size, nodes, [*leaving, *needed], place.job.recovery.last_nodes)
                assert ranks is not None
                return _Found(size, ranks, needed)
        return None

    def _is_reachable(self, place: Place, size: Demand) -> bool:
        """Whether the job would fit once its equals had ended. If not, making them wait would not help it."""
        if self._line.has_one_owner:
            return True
        if (size, place.priority) not in self._unreachable:
            lower, equal = self._victims(place, size, with_scripts=True)
            freed = [*self._leaving(place), *self._merged(equal, lower)]
            if self._room.place(size, self._room.usable(size)[0], freed):
                return True
            self._unreachable.add((size, place.priority))
        return False

    def _victims(
        self, place: Place, size: Demand, with_scripts: bool = False
    ) -> tuple[list[Victim], list[Victim]]:
        """The holders of a lower rank, and the job's equals. Those that should be spared come first."""
        line, own = self._line, (self._borrowing, -place.priority)
        quotas = {**line.quotas, place.account: line.quotas[place.account].plus(place.claim(size.hosts))}
        lower: list[Victim] = []
        equal: list[Victim] = []
        for holder in line.holders:
            if holder is place or holder.is_leaving or (holder.job.is_script and not with_scripts):
                continue
            ranks, room = holder.job.ranks, quotas[holder.account].room_for(holder.seniority)
            parts = [(holder.job.chips > room, ranks)]
            if parts[0][0] and (kept := next((each.hosts for each in holder.sizes if each.chips <= room), 0)):
                parts = [(False, ranks), (True, ranks[kept:])]
            for borrows, part in parts:
                if (rank := (borrows, -holder.priority)) >= own:
                    (lower if rank > own else equal).append(Victim(holder, part, borrows))
                    if rank > own:
                        break

        def order(victim: Victim) -> tuple[object, ...]:
            # A job takes back its owner's own loans before those of others.
            is_own = victim.borrows and not self._borrowing and victim.place.account == place.account
            return is_own, *line.standing(victim.place, victim.borrows)

        return sorted(lower, key=order), sorted(equal, key=order)

    @staticmethod
    def _merged(equal: list[Victim], lower: list[Victim]) -> list[Victim]:
        """An elastic job that borrows may be in both lists, whole and in part."""
        whole = {victim.place for victim in equal}
        return [*equal, *(victim for victim in lower if victim.place not in whole)]

    def _leaving(self, place: Place) -> list[Victim]:
        return [
            Victim(each, each.job.ranks) for each in self._line.holders if each.is_leaving or each is place
        ]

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
        place, update = victim.place, self._updates[victim.place.age]
        what = "back the hosts that it had borrowed" if victim.borrows > self._borrowing else "its hosts"
        ask_to_leave(update, Reason.DISPLACED, f"Job {by.job.id} is ahead of it, and took {what}.")
        place.job = update.job
        if victim.borrows:
            self._drop_turn(place, update)

    def _grow(self, place: Place, update: Update, found: _Found | None) -> None:
        since = update.job.recovery.can_grow_since
        update.set_recovery(can_grow_since=None if found is None else update.now if since is None else since)
        if found is not None:
            more = list(found.ranks)
            for held in update.job.ranks:
                more = _without_one_on(held.node, more)
            self._promise(place, found.size, more)
            if since is not None and update.now - since >= GROW_SECONDS:
                ask_to_leave(update, Reason.GROWING, "More hosts are free.")
        place.job = update.job

    def _start(self, place: Place, update: Update, size: Demand, ranks: tuple[Rank, ...]) -> None:
        job = update.job
        update.set(attempt=job.attempt + 1, spec=spec_at(job, size))
        if job.is_shrunk or update.job.is_shrunk:
            update.set(plan=None if update.job.is_shrunk else job.recovery.full_plan)
        update.set_recovery(last_nodes=())
        give_gang(update, "train", ranks)
        update.move(State.STARTING, *job.recovery.last_restart or ())
        update.add(Mark(f"Attempt {update.job.attempt} starts on {size}."))
        if update.job.is_shrunk:
            update.add(Notice(f"It runs on {size}, of {place.sizes[0]}, until more are free."))
        place.job = update.job
        self._line.holders.append(place)
        self._promise(place, size, ranks)

    def _lack(self, place: Place, update: Update, lack: str) -> None:
        # A cluster that cannot grow loses its node only when it ends, and then it is started again.
        everything = self._capacity.nodes
        if not self._capacity.can_grow and everything and shortage(place.sizes[-1], everything):
            end(update, State.FAILED, Reason.CLUSTER_TOO_SMALL, lack)
        elif self._borrowing:  # No node is added for a job that would borrow it.
            self._wait(place, update)
        else:
            reason = f"{lack} It waits for nodes to join."
            if place.job.id in self._capacity.refused:
                reason += " Ray's autoscaler cannot add them: check its node types' labels and limits."
            _say(update, Reason.CLUSTER_TOO_SMALL, reason)

    def _wait(self, place: Place, update: Update) -> None:
        """The sentence must seldom change, since each change is stored for every job in a long queue."""
        least = place.sizes[-1]
        if self._borrowing:
            code, quota = Reason.OVER_QUOTA, self._line.quotas[place.account].limit
            reason = _over_quota(least, place.job.owner, quota, place.job.is_script)
        else:
            is_behind = least.platform in self._contested
            code = Reason.WAITING_IN_LINE if is_behind else Reason.WAITING_FOR_HOSTS
            reason = _waiting(least, is_behind)
        if self._avoided and (count := self._count_avoided(least)):
            reason += f" Nodes that are avoided after faults: {count}."
        _say(update, code, reason)

    def _count_avoided(self, least: Demand) -> int:
        usable = {node.id for node in self._room.usable(least)[0]}
        return sum(least.accepts(node) and node.id not in usable for node in self._avoided)


@functools.lru_cache(maxsize=4096)
def _waiting(size: Demand, is_behind: bool) -> str:
    return f"It waits for {size} to be free{', behind other jobs' * is_behind}."


@functools.lru_cache(maxsize=4096)
def _over_quota(size: Demand, owner: str, quota: float, is_script: bool) -> str:
    how = (
        "A script cannot borrow, so it waits for room in that" if is_script else f"It waits to borrow {size}"
    )
    return f"It would take {owner} past their quota of {quota}. {how}."


def _say(update: Update, code: Reason, reason: str) -> None:
    """A job that waits to restart goes on saying why it left."""
    job = update.job
    if job.state is State.RESTARTING and job.recovery.last_restart:
        cause, why = job.recovery.last_restart
        is_displaced = cause == Reason.DISPLACED and code != Reason.CLUSTER_TOO_SMALL
        code, reason = Reason.DISPLACED if is_displaced else code, f"{why} {reason}"
    update.move(job.state, code, reason)


def _without_one_on(node: str, ranks: list[Rank]) -> list[Rank]:
    found = next((index for index, rank in enumerate(ranks) if rank.node == node), len(ranks))
    return ranks[:found] + ranks[found + 1 :]
