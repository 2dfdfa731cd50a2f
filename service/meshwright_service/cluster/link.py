"""The thread that makes all of one gang's calls to Ray, so that the scheduler waits for none.

It waits for no single agent either: each answer is dealt with as it comes.
"""

import collections
import dataclasses
import functools
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RuntimeEnvSetupError
from ray.util.tpu import get_tpu_coordinator_env_vars

from meshwright.events import Failed
from meshwright.launch import Group
from meshwright.launch.assignment import NODE_VARIABLE
from meshwright.launch.redaction import Redactor
from meshwright.spec.job import ResourcesSpec
from meshwright_service.cluster import packages, reservation
from meshwright_service.cluster.interface import Sighting, Work
from meshwright_service.cluster.news import News
from meshwright_service.cluster.reservation import AgentHandle, Spare
from meshwright_service.cluster.spares import Spares
from meshwright_service.cluster.spool import Spooled
from meshwright_service.store import Gang, Order

_LOG = logging.getLogger(__name__)
_TICK_SECONDS = 0.25
_READ_EVERY_SECONDS = 0.04
_PATIENCE_SECONDS = 5.0
_KILL_SECONDS = 10.0
_START_SECONDS = 30.0


class GangLink:
    def __init__(
        self,
        name: str,
        gang: Gang,
        work: Work,
        has_node: Callable[[str], bool],
        announce: Callable[[], None],
        spares: Spares,
    ) -> None:
        self._name, self.gang, self._assignment = name, gang, work.assignment
        self._read_code, self._held = work.read_code, work.held
        self._code: Any = None
        self._secrets = work.secrets
        self._has_node, self._news = has_node, News(gang, announce)
        self._ranks = range(len(gang.ranks))
        self._inbox = queue.Queue[Callable[[], None]]()
        self._closed, self._releases = threading.Event(), False
        self._environments: dict[int, dict[str, Any] | None] = {}
        self._spares, self._opened_at = spares, time.monotonic()
        self._group: Any = None
        self._is_reserved = False
        self._agents: dict[int, AgentHandle] = {}
        self._borrowed: dict[int, Spare] = {}
        """The spares that may serve another gang after this one."""
        self._unanswered = collections.Counter[int]()
        self._addresses: dict[int, tuple[str, int]] = {}
        self._may_have_workers = False
        self._next_read: dict[int, float] = {}
        """When to ask each agent that is up, and is not being asked now."""
        self._passed_on: dict[int, Order] = {}
        self._told_to_hold: dict[int, tuple[str, ...] | None] = {}
        """None while an agent has not answered, since two calls might overtake each other."""
        self._kill_due: dict[int, float] = {}
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)

    def open(self, is_new: bool) -> None:
        self._inbox.put(self._ask_for_environments if is_new else self._adopt)
        self.thread.start()

    @property
    def is_starting(self) -> bool:
        """Whether the gang is still starting, and so needs its hosts' CPUs. False after `_START_SECONDS`."""
        is_young = time.monotonic() - self._opened_at < _START_SECONDS
        return is_young and not (self._news.is_under_way or self._closed.is_set())

    @property
    def has_backlog(self) -> bool:
        return self._news.has_backlog

    def agent(self, rank: int) -> AgentHandle | None:
        """For calls of the caller's own. Those may come late, so the agent then serves no other gang."""
        self._borrowed.pop(rank, None)
        return self._agents.get(rank)

    def follow(self, gang: Gang, held: tuple[str, ...], backlogs: int) -> Sighting:
        """`backlogs` counts the gangs that have more news than one pass takes."""
        is_changed = (gang.order, held) != (self.gang.order, self._held)
        self.gang, self._held = gang, held
        if is_changed:
            self._wake()
        return self._news.sighting(gang, backlogs)

    def close(self, release: bool) -> None:
        """Ends the thread. Unless it is released, the gang goes on."""
        self._releases = release
        self._closed.set()
        self._wake()
        if release and self._news.is_stuck:  # The stuck thread may never release it.
            threading.Thread(target=reservation.release, args=[self._name], daemon=True).start()

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _run(self) -> None:
        try:
            # One copy in Ray's object store serves every rank, until the workers have started.
            self._code = (code := self._read_code()) and ray.put(code)
            del code
            pause = 0.0
            while not (self._closed.is_set() or self._news.gone):
                try:
                    deal_with_answer = self._inbox.get(timeout=pause)
                except queue.Empty:
                    pass
                else:
                    deal_with_answer()
                self._news.note_listening()
                self._give_up_if_hopeless()
                self._pass_on_order()
                self._pass_on_held()
                pause = self._read()
        except Exception as error:
            _LOG.exception("Lost touch with the workers of %s.", self._name)
            for rank in self._ranks:
                self._news.lose(rank, self._last_line(error))
        self._closed.wait()
        self._drop_answers()
        if self._releases:
            self._release()

    def _release(self) -> None:
        """Gives back each spare whose worker has exited, and that has answered every call."""
        idle = {
            rank: spare
            for rank, spare in self._borrowed.copy().items()
            if rank in self._news.exited and rank not in self._news.lost and not self._unanswered[rank]
        }
        kept = reservation.disengage(self._name, idle)
        for rank in kept:
            self._spares.give_back(self.gang.ranks[rank].node, idle[rank])
        reservation.release(self._name)

    def _call(
        self,
        rank: int,
        send: Callable[[], Any],
        then: Callable[[int, Any], None],
        if_dead: Callable[[int], None] | None = None,
    ) -> None:
        """Has this thread call `then` with the rank and its answer. `send` must be safe to repeat."""

        def answered(future: Future[Any]) -> None:
            try:
                answer = future.result()
            except ActorUnavailableError:
                # The network failed, and Ray has not given the agent up.
                again = threading.Timer(
                    _TICK_SECONDS, self._inbox.put, [lambda: self._call(rank, send, then, if_dead)]
                )
                again.daemon = True
                again.start()
            except RuntimeEnvSetupError as error:
                self._news.fail(rank, packages.install_failure(self._redacted(error)))
            except RayError as error:
                if if_dead:
                    if_dead(rank)
                else:
                    self._news.lose(rank, self._last_line(error))
            else:
                self._unanswered[rank] -= 1
                then(rank, answer)

        if rank not in self._news.lost:
            self._unanswered[rank] += 1  # A call that fails stays counted, since it may yet arrive.
            call = send()
            # Ray drops the answer to a call whose reference is not kept.
            call.future().add_done_callback(lambda done, _=call: self._deliver(lambda: answered(done)))

    def _deliver(self, deal_with_answer: Callable[[], None]) -> None:
        self._inbox.put(deal_with_answer)
        if self._closed.is_set():
            self._drop_answers()

    def _drop_answers(self) -> None:
        """A large answer is in its node's object store, and that node is not idle while we refer to it."""
        with self._inbox.mutex:
            self._inbox.queue.clear()

    def _ask_for_environments(self) -> None:
        spec = self._assignment.spec
        for index, rank in enumerate(self.gang.ranks):
            if spec["environment"]["pip"]:
                ask = functools.partial(reservation.ask_for_environment, self._name, rank, spec, self._code)
                self._call(index, ask, self._reserve)
            else:
                self._reserve(index, None)

    def _reserve(self, rank: int, environment: dict[str, Any] | Failed | None) -> None:
        """Records a rank's `runtime_env`. Once all have one, it reserves the hosts and starts agents."""
        if isinstance(environment, Failed):
            self._news.fail(rank, environment)
            return
        self._environments[rank] = environment
        if len(self._environments) < len(self._ranks):
            return
        chip = ResourcesSpec.model_validate(self._assignment.spec["resources"]).chip
        self._group = reservation.reserve(self._name, self.gang, chip.offered_as)
        if self._group is None:
            # A node has left. The gang ends once the survey says so too, which tells the scheduler why.
            return
        take = self._spares.take_or_start if len(self._ranks) == 1 else self._spares.take
        spares = {
            index: spare
            for index, place in enumerate(self.gang.ranks)
            if not (place.chips or self._environments[index]) and (spare := take(place.node))
        }
        reservation.engage(self._name, spares)
        self._borrowed.update(spares)
        for index in self._ranks:
            if index in spares:
                self._greet(index, spares[index].agent, if_dead=self._start_agent)
            else:
                self._start_agent(index)
        # Spares run outside the group, which can take Ray most of a second to make when another has just
        # left the same hosts. They use no chips, so at worst they share a CPU with another user of Ray.
        self._is_reserved = len(spares) == len(self._ranks)
        if not self._is_reserved:
            self._call(0, self._group.ready, self._reserved)

    def _start_agent(self, rank: int) -> None:
        self._greet(rank, reservation.start_agent(self._name, self._group, rank, self._environments[rank]))

    def _adopt(self) -> None:
        self._may_have_workers = True
        self._group, agents = reservation.find(self._name, len(self._ranks))
        if not agents:
            self._news.end()
            return
        for rank in self._ranks:
            if rank in agents:
                self._greet(rank, agents[rank])
            else:
                self._news.lose(rank, "It ended while no service ran.")
        self._call(0, self._group.ready, self._reserved)

    def _greet(self, rank: int, agent: AgentHandle, if_dead: Callable[[int], None] | None = None) -> None:
        self._agents[rank] = agent
        self._call(rank, agent.coordinator.remote, self._greeted, if_dead)

    def _greeted(self, rank: int, address: tuple[str, int]) -> None:
        self._addresses[rank], self._next_read[rank] = address, 0.0
        self._start()

    def _reserved(self, *_: object) -> None:
        self._is_reserved = True
        self._start()

    def _start(self) -> None:
        """Starts the workers once every agent is up. An agent that has one already only says its id."""
        if not self._is_reserved or len(self._addresses) < len(self._ranks) or self.gang.order is Order.KILL:
            return
        self._may_have_workers = True
        host, port = self._addresses[0]
        host = f"[{host}]" if ":" in host else host
        gang, code, self._code = self.gang, self._code, None
        slices = gang.ranks[-1].slice + 1
        for index, place in enumerate(gang.ranks):
            group = Group(index, len(gang.ranks), f"{host}:{port}" if gang.action == "train" else "")
            variables = get_tpu_coordinator_env_vars(host, slices, place.slice) if slices > 1 else {}
            variables[NODE_VARIABLE] = place.node
            if gang.action != "train":
                variables["CUDA_VISIBLE_DEVICES"] = ""  # The node's GPUs may be another job's.
            line = dataclasses.replace(self._assignment, group=group).encode()
            start = functools.partial(self._agents[index].start.remote, line, variables, self._secrets, code)
            self._call(index, start, self._news.started)
            self._passed_on.pop(index, None)

    def _give_up_if_hopeless(self) -> None:
        """Ends the gang if a rank is lost before workers start. Later, it only reports stranded ranks."""
        # A group that is pinned to a node that has left would wait for ever.
        stranded = [
            rank
            for rank in self._ranks - self._addresses.keys()
            if not self._has_node(self.gang.ranks[rank].node)
        ]
        if self._may_have_workers:
            if not self._news.gone:
                for rank in stranded:
                    self._news.lose(rank, "Its node has left the cluster.")
        elif stranded or self._news.lost or self.gang.order is Order.KILL:
            self._news.end()

    def _pass_on_order(self) -> None:
        if not self._may_have_workers:
            return
        order, now = self.gang.order, time.monotonic()
        for rank, agent in self._agents.items():
            if order is not self._passed_on.get(rank, Order.RUN):
                self._passed_on[rank] = order
                if order is Order.KILL:
                    self._kill_due[rank] = now + _KILL_SECONDS
                method = agent.kill if order is Order.KILL else agent.request_stop
                self._call(rank, method.remote, functools.partial(self._obeyed, order))
            if now - self._news.deaf_seconds(rank) > self._kill_due.get(rank, math.inf):
                del self._kill_due[rank]
                self._news.lose(rank, f"It did not end its worker within {_KILL_SECONDS:g} seconds.")

    def _obeyed(self, order: Order, rank: int, _: None) -> None:
        if order is Order.KILL:
            self._kill_due.pop(rank, None)

    def _pass_on_held(self) -> None:
        held = self._held
        for rank in self._addresses:
            # An agent that an earlier release started cannot hold checkpoints.
            if self._told_to_hold.get(rank, ()) not in (None, held) and hasattr(self._agents[rank], "hold"):
                self._told_to_hold[rank] = None
                hold = functools.partial(self._agents[rank].hold.remote, list(held))
                self._call(rank, hold, lambda rank, _: self._told_to_hold.update({rank: held}))

    def _read(self) -> float:
        """Asks the agents that are due for their events, and returns the time until the next is."""
        if self._news.is_full:
            return _READ_EVERY_SECONDS  # While the store is behind, events wait with the agents.
        now = time.monotonic()
        for rank in [rank for rank, due in self._next_read.items() if due <= now]:
            del self._next_read[rank]
            cursors = self._news.fetched[rank], self.gang.ranks[rank].cursor
            read = functools.partial(self._agents[rank].read.remote, *cursors, _PATIENCE_SECONDS)
            self._call(rank, read, functools.partial(self._receive, now))
        return min([_TICK_SECONDS, *(due - now for due in self._next_read.values())])

    def _receive(self, asked_at: float, rank: int, spooled: list[Spooled]) -> None:
        self._news.receive(rank, spooled, asked_at)
        if rank not in self._news.exited:
            self._next_read[rank] = asked_at + _READ_EVERY_SECONDS

    def _redacted(self, error: Exception) -> str:
        spec = self._assignment.spec
        environment = {**os.environ, **spec["environment"]["variables"], **self._secrets}
        return Redactor.of_job(spec, environment, self._secrets).text(str(error))

    def _last_line(self, error: Exception) -> str:
        """The last line of a Ray error, which has the cause. The lines before it are mostly identifiers."""
        return (self._redacted(error).strip().splitlines() or [type(error).__name__])[-1].strip()[:300]
