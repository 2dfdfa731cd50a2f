"""Whose hosts a job may take, and the fewest of those that it needs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshwright_service.scheduler.line import Account, Line, Place
from meshwright_service.scheduler.placement import Demand
from meshwright_service.scheduler.room import Room, Victim
from meshwright_service.scheduler.shares import Quota
from meshwright_service.store import Rank


class Found(NamedTuple):
    size: Demand
    ranks: tuple[Rank, ...]
    victims: list[Victim]


class Search:
    """For one round of a pass: that of the jobs within their quotas, or that of the jobs that borrow.

    A holder is lower than a job if only the holder borrows, or else if its priority is lower. If both
    are the same, they are equals.
    """

    def __init__(self, line: Line, room: Room, borrowing: bool) -> None:
        self._line, self._room, self._borrowing = line, room, borrowing
        self._unreachable: set[tuple[Demand, int]] = set()
        self._known: dict[tuple[Quota, int], tuple[list[Victim], list[Victim]]] = {}
        """A quota is replaced whenever one of its jobs gets hosts, so these stay true."""

    def find(self, place: Place, sizes: Sequence[Demand], is_growing: bool = False) -> Found | None:
        """The largest size that the job is due, where it would go, and the jobs that must leave for it.

        A job displaces its equals only to get its least size, and grows past its quota only on idle hosts.
        """
        nodes, leaving = self._room.usable(place.sizes[-1])[0], self._leaving(place)
        for size in sizes:
            needed: list[Victim] | None = [] if self._room.fits(size, nodes, leaving) else None
            if needed is None and not (is_growing and self._borrowing):
                lower, equal = self._victims(place, size)
                needed = self._fewest(place, size, leaving, lower, [])
                if needed is None and size is sizes[-1] and not is_growing:
                    behind = self._line.behind(place, (victim.place for victim in equal), self._borrowing)
                    if equal := [victim for victim in equal if victim.place in behind]:
                        needed = self._fewest(place, size, leaving, lower, equal)
            if needed is not None:
                ranks = self._room.place(size, nodes, [*leaving, *needed], place.job.recovery.last_nodes)
                assert ranks is not None
                return Found(size, ranks, needed)
        return None

    def is_reachable(self, place: Place, size: Demand) -> bool:
        """Whether the job would fit once its equals had ended. If not, making them wait would not help it."""
        if self._line.has_one_owner:
            return True
        if (size, place.priority) not in self._unreachable:
            freed = [*self._leaving(place), *_merged(*self._victims(place, size, with_scripts=True))]
            if self._room.fits(size, self._room.usable(size)[0], freed):
                return True
            self._unreachable.add((size, place.priority))
        return False

    def _fewest(
        self, place: Place, size: Demand, leaving: list[Victim], lower: list[Victim], equal: list[Victim]
    ) -> list[Victim] | None:
        nodes = self._room.usable(place.sizes[-1])[0]
        if not ((lower or equal) and self._room.fits(size, nodes, [*leaving, *_merged(lower, equal)])):
            return None

        def order(victim: Victim) -> tuple[object, ...]:
            # A job takes back its owner's own loans before those of others.
            is_own = victim.borrows and not self._borrowing and victim.place.account == place.account
            return is_own, *self._line.standing(victim.place, victim.borrows)

        victims = _merged(sorted(lower, key=order), sorted(equal, key=order))
        return self._room.fewest(size, nodes, leaving, victims)

    def _victims(
        self, place: Place, size: Demand, with_scripts: bool = False
    ) -> tuple[list[Victim], list[Victim]]:
        """The holders that are lower than the job, and its equals."""
        lower: list[Victim] = []
        equal: list[Victim] = []
        for account in self._line.holders_of:
            quota = self._line.quotas[account]
            if account == place.account:  # Its claim may leave no room for its owner's later jobs.
                found = self._of(account, quota.plus(place.claim(size.hosts)), place.priority)
            elif (key := (quota, place.priority)) in self._known:
                found = self._known[key]
            else:
                found = self._known[key] = self._of(account, quota, place.priority)
            lower += found[0]
            equal += found[1]

        def movable(victims: list[Victim]) -> list[Victim]:
            staying = (each for each in victims if not (each.place is place or each.place.is_leaving))
            return [each for each in staying if with_scripts or not each.place.is_script]

        return movable(lower), movable(equal)

    def _of(self, account: Account, quota: Quota, priority: int) -> tuple[list[Victim], list[Victim]]:
        own = (self._borrowing, -priority)
        lower, equal = [], []
        for holder in self._line.holders_of[account]:
            for victim in _parts(holder, quota):
                if (rank := (victim.borrows, -holder.priority)) > own:
                    lower.append(victim)
                    break
                if rank == own:
                    equal.append(victim)
        return lower, equal

    def _leaving(self, place: Place) -> list[Victim]:
        return [
            Victim(each, each.job.ranks) for each in self._line.holders if each.is_leaving or each is place
        ]


def _parts(holder: Place, quota: Quota) -> Iterator[Victim]:
    """All that it holds, and then, if the quota covers a smaller size of it, the hosts past that size."""
    ranks, room = holder.job.ranks, quota.room_for(holder.seniority)
    if holder.job.chips <= room:
        yield Victim(holder, ranks)
    elif kept := next((size.hosts for size in holder.sizes if size.chips <= room), 0):
        yield Victim(holder, ranks)
        yield Victim(holder, ranks[kept:], borrows=True)
    else:
        yield Victim(holder, ranks, borrows=True)


def _merged(lower: list[Victim], equal: list[Victim]) -> list[Victim]:
    """The equals first. An elastic job that borrows may be in both lists, whole and in part."""
    whole = {victim.place for victim in equal}
    return [*equal, *(victim for victim in lower if victim.place not in whole)]
