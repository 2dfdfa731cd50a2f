"""`Cluster` on a Ray that this process has joined."""

import logging
import threading
import time
from collections.abc import Callable, Collection

import ray
from ray._private.state import available_resources_per_node

from meshwright_service.cluster import reservation
from meshwright_service.cluster.embedded import EmbeddedRay
from meshwright_service.cluster.interface import Capacity, Sighting, Work
from meshwright_service.cluster.link import GangLink
from meshwright_service.cluster.resources import node_of
from meshwright_service.store import Gang

_LOG = logging.getLogger(__name__)
_SURVEY_SECONDS = 0.5
_RELEASE_SECONDS = 5.0


class RayCluster:
    def __init__(self, namespace: str, head: EmbeddedRay | None) -> None:
        self._prefix = f"{namespace}-"
        self._head = head
        self._listeners: list[Callable[[], None]] = []
        self._links: dict[str, GangLink] = {}
        self._released: list[GangLink] = []
        self._knows_its_gangs = threading.Event()
        self._closed = threading.Event()
        self._capacity = self._survey()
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
        return self._links[self._prefix + gang.name].follow(gang)

    def keep_only(self, names: Collection[str]) -> None:
        wanted = {self._prefix + name for name in names}
        self._released = [link for link in self._released if link.thread.is_alive()]
        for name in self._links.keys() - wanted:
            self._released.append(link := self._links.pop(name))
            link.close(release=True)
        self._knows_its_gangs.set()

    def check(self) -> None:
        if self._head is not None:
            self._head.check()

    def close(self) -> None:
        """Lets releases finish. Gangs that are still wanted go on, for the next service to adopt."""
        self._closed.set()
        for link in self._links.values():
            link.close(release=False)
        deadline = time.monotonic() + _RELEASE_SECONDS
        for thread in (self._surveyor, *(link.thread for link in (*self._released, *self._links.values()))):
            thread.join(max(deadline - time.monotonic(), 0))

    def _link(self, gang: Gang, work: Work, is_new: bool) -> None:
        name = self._prefix + gang.name
        self._links[name] = GangLink(
            name, gang, work.assignment, work.read_code(), is_new, self._has_node, self._announce
        )

    def _has_node(self, node_id: str) -> bool:
        return any(node.id == node_id for node in self._capacity.nodes)

    def _keep_surveying(self) -> None:
        swept = False
        while not self._closed.wait(_SURVEY_SECONDS):
            try:
                if not swept and self._knows_its_gangs.is_set():
                    reservation.release_strays(self._prefix, self._links)
                    swept = True
                if (capacity := self._survey()) != self._capacity:
                    self._capacity = capacity
                    self._announce()
            except Exception as error:
                _LOG.warning("Ray did not say what it has: %s", error)

    def _survey(self) -> Capacity:
        available = available_resources_per_node()
        entries = sorted((entry for entry in ray.nodes() if entry["Alive"]), key=lambda e: e["NodeID"])
        nodes = tuple(node_of(entry, available.get(entry["NodeID"], {})) for entry in entries)
        return Capacity(nodes, can_grow=not self.embedded)

    def _announce(self) -> None:
        for listener in self._listeners:
            listener()
