"""What is free during one pass of the queue, and whose hosts a job would need besides."""

import bisect
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from meshwright_service.cluster import Node
from meshwright_service.scheduler.line import Place
from meshwright_service.scheduler.placement import Demand, place, shortage, usable
from meshwright_service.store import Rank


class Victim(NamedTuple):
    """A job that may be asked to leave."""

    place: Place
    ranks: tuple[Rank, ...]
    """What that would free. An elastic job comes back at once for the part that its quota covers."""
    borrows: bool = False


class Room:
    def __init__(self, nodes: Sequence[Node], held: Iterable[Rank]) -> None:
        self._nodes, self._avoided = nodes, [node for node in nodes if node.avoided]
        self._free = {node.id: (node.free_cpus, node.free_chips) for node in nodes}
        """It is below 0 where hosts are both held and promised."""
        self._copies: dict[tuple[str, int, int], Node] = {}
        self._usable = _usable_among(tuple(nodes))
        self.take(held)

    def take(self, ranks: Iterable[Rank]) -> None:
        _add(self._free, ranks, -1)

    def usable(self, least: Demand) -> tuple[list[Node], str | None]:
        """The nodes that a job of this least size may have, and why it would not fit them even if idle."""
        if least not in self._usable:
            nodes = usable(least, self._nodes)
            self._usable[least] = [node for node in nodes if least.accepts(node)], shortage(least, nodes)
        return self._usable[least]

    def count_avoided(self, least: Demand) -> int:
        """The nodes that a job could have if they had caused no faults."""
        if not self._avoided:
            return 0
        allowed = {node.id for node in self.usable(least)[0]}
        return sum(least.accepts(node) and node.id not in allowed for node in self._avoided)

    def fits(self, size: Demand, nodes: Sequence[Node], freed: Iterable[Victim]) -> bool:
        return self.place(size, nodes, freed) is not None

    def place(
        self, size: Demand, nodes: Sequence[Node], freed: Iterable[Victim] = (), last: Sequence[str] = ()
    ) -> tuple[Rank, ...] | None:
        """A job goes back to its `last` nodes if it can. They have its standbys and compiled programs."""
        free, kind = dict(self._free), size.platform != "cpu"
        _add(free, (rank for victim in freed for rank in victim.ranks), 1)
        each = size.devices_per_host if size.platform == "gpu" else 1
        nodes = [node for node in nodes if free[node.id][kind] >= each]
        # Most tries fail, and counting is much quicker than placing.
        if sum([free[node.id][kind] // each for node in nodes]) < size.hosts:
            return None
        nodes = [self._with(node, *free[node.id]) for node in nodes]
        if own := [node for node in nodes if node.id in last]:
            return place(size, own) or place(size, [*own, *(node for node in nodes if node.id not in last)])
        return place(size, nodes)

    def fewest(
        self, size: Demand, nodes: Sequence[Node], leaving: Sequence[Victim], victims: Sequence[Victim]
    ) -> list[Victim]:
        """Those that must leave for `size` to fit, sparing the first ones. All together must be enough."""

        def fits(freed: Sequence[Victim]) -> bool:
            return self.fits(size, nodes, [*leaving, *freed])

        spared = bisect.bisect_left(range(len(victims)), True, key=lambda n: not fits(victims[n + 1 :]))
        needed = list(victims[spared:])
        for victim in victims[spared + 1 :]:
            if fits(others := [other for other in needed if other is not victim]):
                needed = others
        return needed

    def _with(self, node: Node, cpus: int, chips: int) -> Node:
        if (key := (node.id, max(cpus, 0), max(chips, 0))) not in self._copies:
            self._copies[key] = dataclasses.replace(node, free_cpus=key[1], free_chips=key[2])
        return self._copies[key]


@functools.lru_cache(maxsize=4)
def _usable_among(nodes: tuple[Node, ...]) -> dict[Demand, tuple[list[Node], str | None]]:
    """What `Room.usable` has found. It holds for later passes too, as long as the nodes are the same."""
    return {}


def _add(free: dict[str, tuple[int, int]], ranks: Iterable[Rank], sign: int) -> None:
    for rank in ranks:
        if before := free.get(rank.node):
            free[rank.node] = (before[0] + sign * rank.cpus, before[1] + sign * rank.chips)
