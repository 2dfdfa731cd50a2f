"""Agents that wait on a node for a gang, since Ray takes a second or two to start one.

They hold nothing, so they serve only ranks to which Ray need not assign chips. Even so, Ray counts a node
with a spare as busy, and its autoscaler never removes one that is.

A spare comes back when its worker has exited, so a series of short jobs starts no new agents.
"""

import collections
import contextlib
import secrets
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray

from meshwright_service.cluster import reservation
from meshwright_service.cluster.agent import LEASE_SECONDS
from meshwright_service.cluster.interface import Node
from meshwright_service.cluster.reservation import Spare

_MOST_FOR_TRAINING = 2
_RENEW_SECONDS = LEASE_SECONDS / 6
_RETURN_SECONDS = 0.3
_SURPLUS_SECONDS = 10.0
"""How long a spare that has come back stays on a node that has enough."""


@dataclass
class _Waiting:
    spare: Spare
    call: Any = None
    answer: Future[None] | None = None
    renewed_at: float = -_RENEW_SECONDS
    since: float = field(default_factory=time.monotonic)

    @property
    def is_dead(self) -> bool:
        return self.answer is not None and self.answer.done() and self.answer.exception() is not None


class Spares:
    def __init__(self, prefix: str) -> None:
        self._prefix = f"{prefix}spare-"
        self._own_prefix = f"{self._prefix}{secrets.token_hex(4)}-"
        self._lock = threading.Condition()
        self._waiting: dict[str, list[_Waiting]] = collections.defaultdict(list)

    def take(self, node_id: str) -> Spare | None:
        """Takes one of the node's spares, if it has any. That may still be starting, or have just died."""
        with self._lock:
            return self._waiting[node_id].pop(0).spare if self._waiting.get(node_id) else None

    def take_or_start(self, node_id: str) -> Spare:
        """A gang is often launched just as another ends, so it first gives that one's spare a moment."""
        with self._lock:
            if node_id in self._waiting:
                self._lock.wait_for(lambda: self._waiting.get(node_id), _RETURN_SECONDS)
            return self.take(node_id) or self._start(node_id)

    def give_back(self, node_id: str, spare: Spare) -> None:
        """It is the next to be taken, since the others may still be starting."""
        with self._lock:
            self._waiting[node_id].insert(0, _Waiting(spare))
            self._lock.notify_all()

    def tend(
        self, nodes: Iterable[Node], starting: Collection[str] = (), preparing: Collection[str] = ()
    ) -> None:
        """Keeps spares on `nodes` and on no other.

        None is added on a node where a gang is `starting`, unless it has none and is `preparing` a job.
        """
        # One spare is for preparing jobs. On a node with chips, it also keeps the standby alive.
        wanted = {node.id: 1 + (0 if node.chips else min(node.cpus, _MOST_FOR_TRAINING)) for node in nodes}
        with self._lock:
            for node_id in self._waiting.keys() - wanted.keys():
                _dismiss(self._waiting.pop(node_id))
            for node_id, count in wanted.items():
                waiting = self._waiting[node_id]
                _dismiss(dead := [each for each in waiting if each.is_dead])
                waiting[:] = [each for each in waiting if each not in dead]
                while len(waiting) > count and time.monotonic() - waiting[-1].since > _SURPLUS_SECONDS:
                    _dismiss([waiting.pop()])
                may_refill = node_id not in starting or (node_id in preparing and not waiting)
                while may_refill and len(waiting) < count:
                    waiting.append(_Waiting(self._start(node_id)))
                for each in waiting:
                    _renew(each)

    def end_strays(self) -> None:
        """Kills the spares of an earlier service, except those that work for a gang."""
        working = reservation.working_spares(self._prefix.removesuffix("spare-"))
        for name in ray.util.list_named_actors():
            if (
                name.startswith(self._prefix)
                and not name.startswith(self._own_prefix)
                and name not in working
            ):
                with contextlib.suppress(ValueError):
                    ray.kill(ray.get_actor(name))

    def close(self) -> None:
        self.tend(())

    def _start(self, node_id: str) -> Spare:
        return reservation.start_spare(self._own_prefix + secrets.token_hex(4), node_id)


def nodes_to_keep(nodes: Sequence[Node], held: Collection[str]) -> list[Node]:
    """The `held` nodes, and the rest of their TPU slices, which are of no use with a host missing.

    Ray ends a draining node as soon as it is idle, so that one gets no spare.
    """
    slices = {node.slice for node in nodes if node.slice and node.id in held}
    return [node for node in nodes if (node.id in held or node.slice in slices) and not node.draining]


def _renew(waiting: _Waiting) -> None:
    now = time.monotonic()
    if now - waiting.renewed_at >= _RENEW_SECONDS and (waiting.answer is None or waiting.answer.done()):
        waiting.call, waiting.renewed_at = waiting.spare.agent.stand_by.remote(), now
        waiting.answer = waiting.call.future()


def _dismiss(waiting: Iterable[_Waiting]) -> None:
    for each in waiting:
        ray.kill(each.spare.agent)
