"""`Cluster` on a Ray that this process has joined."""

import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence

from meshwright_service.cluster import reservation
from meshwright_service.cluster.autoscaler import Autoscaler
from meshwright_service.cluster.embedded import EmbeddedRay
from meshwright_service.cluster.head_monitor import HeadMonitor
from meshwright_service.cluster.interface import Capacity, ClusterError, Need, Sighting, Work
from meshwright_service.cluster.link import GangLink
from meshwright_service.cluster.profiles import fetch_profile
from meshwright_service.cluster.spares import Spares, nodes_to_keep
from meshwright_service.cluster.survey import Survey
from meshwright_service.store import Gang

_LOG = logging.getLogger(__name__)
_SURVEY_SECONDS = 0.5
_QUIET_SECONDS = 1.0
_RELEASE_SECONDS = 5.0


class RayCluster:
    def __init__(self, namespace: str, head: EmbeddedRay | None) -> None:
        self._prefix = f"{namespace}-"
        self._head = head
        self._listeners: list[Callable[[], None]] = []
        self._links: dict[str, GangLink] = {}
        self._backlogs = 0
        self._released: list[tuple[GangLink, float]] = []
        self._needs: tuple[Need, ...] | None = None
        self._autoscaler = Autoscaler()
        self._starting_at: dict[str, float] = {}
        """By node, when a gang was last seen to be starting there."""
        self._knows_its_gangs = threading.Event()
        self._closed = threading.Event()
        self._survey = Survey(self._prefix)
        self._capacity = self._measure()
        self._spares = Spares(self._prefix)
        self._tend_spares()
        self._head_monitor = HeadMonitor()
        self._surveyor = threading.Thread(target=self._keep_surveying, name="survey", daemon=True)
        self._surveyor.start()

    @property
    def embedded(self) -> bool:
        return self._head is not None

    def capacity(self) -> Capacity:
        return self._capacity

    def listen(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def launch(self, gang: Gang, work: Work) -> None:
        self._link(gang, work, is_new=True)

    def follow(self, gang: Gang, work: Work) -> Sighting:
        if self._prefix + gang.name not in self._links:
            self._link(gang, work, is_new=False)
        return self._links[self._prefix + gang.name].follow(gang, work.held, self._backlogs)

    def keep_only(self, names: Collection[str]) -> None:
        wanted, now = {self._prefix + name for name in names}, time.monotonic()
        self._released = [
            (link, then)
            for link, then in self._released
            if link.thread.is_alive() or now - then < _RELEASE_SECONDS
        ]
        for name in self._links.keys() - wanted:
            self._released.append((self._links[name], now))
            self._links.pop(name).close(release=True)
        self._backlogs = sum(link.has_backlog for link in self._links.values())
        self._knows_its_gangs.set()

    def ask_for(self, needs: Sequence[Need]) -> None:
        if not self.embedded:
            self._needs = tuple(needs)

    def profile(self, gang: Gang, rank: int, seconds: float) -> AsyncIterator[bytes]:
        link = self._links.get(self._prefix + gang.name)
        return fetch_profile(link.agent(rank) if link else None, seconds)

    def check(self) -> None:
        if self._head is not None:
            self._head.check()
        elif self._head_monitor.loss:
            raise ClusterError(self._head_monitor.loss)

    def close(self) -> bool:
        """Lets releases finish. Gangs that are still wanted go on, for the next service to adopt.

        Returns whether Ray still answers. If it does not, a call to it would hang.
        """
        answers = self._head_monitor.close()
        self._closed.set()
        for link in self._links.values():
            link.close(release=False)
        deadline = time.monotonic() + (_RELEASE_SECONDS if answers else 0)
        for thread in (self._surveyor, *(link.thread for link in self._all_links())):
            thread.join(max(deadline - time.monotonic(), 0))
        return answers

    def _link(self, gang: Gang, work: Work, is_new: bool) -> None:
        name = self._prefix + gang.name
        link = GangLink(name, gang, work, self._has_node, self._announce, self._spares)
        self._links[name] = link
        link.open(is_new)

    def _all_links(self) -> Iterator[GangLink]:
        """Any thread may use this. A link that is being released is in the second list before it leaves."""
        yield from list(self._links.values())
        yield from (link for link, _ in list(self._released))

    def _has_node(self, node_id: str) -> bool:
        return any(node.id == node_id for node in self._capacity.nodes)

    def _keep_surveying(self) -> None:
        swept = False
        while not self._closed.wait(_SURVEY_SECONDS):
            try:
                if (capacity := self._measure()) != self._capacity:
                    self._capacity = capacity
                    self._announce()
                if not swept and self._knows_its_gangs.is_set():
                    reservation.release_strays(self._prefix, self._links)
                    self._spares.end_strays()
                    swept = True
                self._tend_spares()
                if self._needs is not None:
                    self._autoscaler.ask_for(self._needs)
            except Exception as error:
                if not self._head_monitor.loss:
                    _LOG.warning("Ray did not say what it has: %s", error)
        if self._head_monitor.loss:
            return
        self._spares.close()
        self._autoscaler.close()

    def _measure(self) -> Capacity:
        nodes = self._survey.nodes(link.gang for link in self._all_links())
        return Capacity(nodes, can_grow=not self.embedded, refused=self._autoscaler.refused)

    def _tend_spares(self) -> None:
        """Keeps spares only on permanent nodes and those that jobs hold, so that any other node can leave."""
        held, preparing, now = set(self._survey.permanent), set[str](), time.monotonic()
        for link in list(self._links.values()):
            held |= (nodes := {rank.node for rank in link.gang.ranks})
            if link.gang.action == "prepare":
                preparing.add(link.gang.ranks[0].node)
            # A new agent takes a second of a processor, which a gang that is starting needs more.
            if link.is_starting:
                self._starting_at |= dict.fromkeys(nodes, now)
        self._starting_at = {n: then for n, then in self._starting_at.items() if now - then <= _QUIET_SECONDS}
        held.update(*(need.nodes for need in self._needs or ()))
        self._spares.tend(nodes_to_keep(self._capacity.nodes, held), self._starting_at, preparing)

    def _announce(self) -> None:
        for listener in self._listeners:
            listener()
