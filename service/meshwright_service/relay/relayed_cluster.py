"""`Cluster` by way of a relay. Jobs can tamper with the relay, so it is trusted no more than they are."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import threading
import time
import typing
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import TypeAdapter

from meshwright.events import decode
from meshwright.launch.profiles import ProfileError
from meshwright.spec import InputError
from meshwright_service.cluster import Capacity, ClusterError, Need, Record, Sighting, Work, reach
from meshwright_service.jobs import Conflict
from meshwright_service.relay.messages import (
    PROTOCOL,
    Answer,
    Call,
    Farewell,
    FromRelay,
    Hello,
    NextPiece,
    Open,
    Orders,
    Report,
    Seen,
    Wanted,
)
from meshwright_service.relay.wire import SILENCE_SECONDS, Wire, WireError, ray_token
from meshwright_service.store import Gang

_Result = TypeVar("_Result")
_LOG = logging.getLogger(__name__)
_IDLE_SECONDS = 0.25
_FRESH_SECONDS = 1.0
"""A report that is older counts toward each gang's lag, so that no worker is blamed for the silence."""
_JOINING_SECONDS = 110
_FLUSH_SECONDS = 5
_LOST = "The service has lost its relay. Try again shortly."


@contextlib.contextmanager
def connect_to_relay(store_id: str, address: str) -> Iterator["RelayedCluster"]:
    token = ray_token()
    connected = reach("--relay", address, "the relay's HOST:PORT", "Start `meshwright relay` there.")
    with contextlib.closing(Wire(connected, FromRelay)) as wire:
        try:
            wire.authenticate(token, is_relay=False)
            wire.send(Hello(PROTOCOL, store_id))
            wire.wait_at_most(_JOINING_SECONDS)
            first, _ = wire.receive()
        except WireError as error:
            raise ClusterError(f"--relay: what listens at {address} {error}.") from None
        if not (isinstance(first, Report) and first.capacity):
            reason = _one_line(first.reason) if isinstance(first, Farewell) else "It did not list the nodes."
            raise ClusterError(f"The relay at {address} cannot serve. {reason}")
        wire.wait_at_most(SILENCE_SECONDS)
        with contextlib.closing(RelayedCluster(wire, address, first.capacity)) as cluster:
            yield cluster


@dataclass
class _Followed:
    gang: Gang
    work: Work
    is_new: bool
    is_open: bool | None = None
    """Whether the relay was told of it. None until that has been tried."""
    sighting: Sighting = field(default_factory=Sighting)

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.gang.order, tuple(rank.cursor for rank in self.gang.ranks), self.work.held)


class RelayedCluster:
    """Its methods only note what is wanted, and read what was last reported. Two threads do the talking."""

    embedded = False

    def __init__(self, wire: Wire, address: str, capacity: Capacity) -> None:
        self._wire, self._address, self._capacity = wire, address, capacity
        self._listeners: list[Callable[[], None]] = []
        self._lock, self._due = threading.Lock(), threading.Event()
        self._gangs: dict[str, _Followed] = {}
        self._knows_its_gangs = self._is_closing = False
        self._needs: tuple[Need, ...] | None = None
        self._numbers = itertools.count()
        self._requests: list[Call | NextPiece] = []
        self._answers: dict[int, Future[tuple[Answer, bytes]]] = {}
        self._current_at = time.monotonic()
        self._loss: str | None = None
        self._sender = threading.Thread(target=self._talk, args=[self._send], name="to-relay", daemon=True)
        self._reader = threading.Thread(target=self._talk, args=[self._read], name="from-relay", daemon=True)
        self._sender.start()
        self._reader.start()

    def capacity(self) -> Capacity:
        return self._capacity

    def listen(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def launch(self, gang: Gang, work: Work) -> None:
        with self._lock:
            self._gangs[gang.name] = _Followed(gang, work, is_new=True)
        self._due.set()

    def follow(self, gang: Gang, work: Work) -> Sighting:
        # The age is read first, since a report's sightings are stored before its time is.
        age = time.monotonic() - self._current_at
        with self._lock:
            followed = self._gangs.setdefault(gang.name, _Followed(gang, work, is_new=False))
            followed.gang, followed.work, seen = gang, work, followed.sighting
        self._due.set()
        records = tuple(record for record in seen.records if record.number >= gang.ranks[record.rank].cursor)
        return dataclasses.replace(seen, records=records, lag=seen.lag + (age if age > _FRESH_SECONDS else 0))

    def keep_only(self, names: Collection[str]) -> None:
        with self._lock:
            self._gangs = {name: followed for name, followed in self._gangs.items() if name in names}
            self._knows_its_gangs = True
        self._due.set()

    def ask_for(self, needs: Sequence[Need]) -> None:
        self._needs = tuple(needs)
        self._due.set()

    async def profile(self, gang: Gang, rank: int, seconds: float) -> AsyncIterator[bytes]:
        profile = next(self._numbers)
        while True:
            request = NextPiece(next(self._numbers), profile, gang.name, rank, seconds)
            answer, piece = await asyncio.wrap_future(self._ask(request))
            if answer.error:
                raise ProfileError(_one_line(answer.error))
            if not piece:
                return
            yield piece

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        answer, _ = self._ask(Call(next(self._numbers), function.__name__, list(arguments))).result()
        if answer.error:
            raise (InputError if answer.is_bad_input else Conflict)(_one_line(answer.error))
        try:
            return TypeAdapter(typing.get_type_hints(function)["return"]).validate_python(answer.value)
        except ValueError:
            raise Conflict(
                "The relay's answer cannot be read. Install the same Meshwright on both."
            ) from None

    def check(self) -> None:
        if self._loss:
            raise ClusterError(self._loss)

    def close(self) -> None:
        """Sends the last orders. Gangs that are still wanted go on, for the next service to adopt."""
        self._is_closing = True
        self._due.set()
        self._sender.join(_FLUSH_SECONDS)
        # The relay hangs up when it has read them. Closing with its reports unread could lose them.
        self._wire.stop_sending()
        self._reader.join(_FLUSH_SECONDS)
        self._wire.hang_up()
        self._reader.join()

    def _ask(self, request: Call | NextPiece) -> Future[tuple[Answer, bytes]]:
        answer = Future[tuple[Answer, bytes]]()
        answer.set_running_or_notify_cancel()  # A caller that leaves does not take the request back.
        with self._lock:
            if self._loss:
                answer.set_result((Answer(request.id, error=_LOST), b""))
            else:
                self._answers[request.id] = answer
                self._requests.append(request)
        self._due.set()
        return answer

    def _talk(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except WireError as error:
            self._lose(f"The relay at {self._address} {error}.")
        except Exception:
            _LOG.exception("Lost touch with the relay.")
            self._lose(f"The service cannot go on with the relay at {self._address}.")

    def _lose(self, why: str) -> None:
        with self._lock:
            self._loss = self._loss or why
            answers, self._answers = self._answers, {}
        for id, answer in answers.items():
            answer.set_result((Answer(id, error=_LOST), b""))

    def _send(self) -> None:
        told_gangs, told_needs, told_at, is_last = None, None, 0.0, False
        while not (is_last or self._loss):
            self._due.wait(_IDLE_SECONDS)
            self._due.clear()
            is_last = self._is_closing
            with self._lock:
                followed, knows_its_gangs = list(self._gangs.values()), self._knows_its_gangs
                requests, self._requests = self._requests, []
            # The relay ends any gang that it does not know at its first list of them, so they open before.
            for each in followed:
                if each.is_open is None:
                    self._open(each)
            gangs = {x.gang.name: x.wanted for x in followed if x.is_open} if knows_its_gangs else None
            needs, now = self._needs, time.monotonic()
            orders = Orders(
                now, None if gangs == told_gangs else gangs, None if needs == told_needs else needs
            )
            if orders != Orders(now) or now - told_at >= _IDLE_SECONDS:
                self._wire.send(orders)
                told_gangs, told_needs, told_at = gangs, needs, now
            for request in requests:
                self._wire.send(request)

    def _open(self, followed: _Followed) -> None:
        gang, work = followed.gang, followed.work
        try:
            message = Open(gang, followed.is_new, work.assignment.encode(), work.held, work.secrets)
            code = work.read_code()
        except Exception as error:  # One job's trouble is that job's alone.
            _LOG.exception("Cannot hand %s to the relay.", gang.name)
            lost = dict.fromkeys(range(len(gang.ranks)), f"The service met a {type(error).__name__}.")
            followed.is_open, followed.sighting = False, Sighting(lost=lost)
            return
        followed.is_open = True
        self._wire.send(message, code)

    def _read(self) -> None:
        while True:
            message, attachment = self._wire.receive()
            match message:
                case Report():
                    self._take_report(message)
                case Answer():
                    with self._lock:
                        answer = self._answers.pop(message.id, None)
                    if answer:
                        answer.set_result((message, attachment))
                case Farewell():
                    self._lose(_one_line(message.reason))
                    return

    def _take_report(self, report: Report) -> None:
        for name, seen in report.gangs.items():
            if followed := self._gangs.get(name):
                followed.sighting = _sighting(seen, len(followed.gang.ranks))
        self._capacity = report.capacity or self._capacity
        self._current_at = max(self._current_at, min(time.monotonic(), report.answers_to))
        if report.gangs or report.capacity:
            for listener in self._listeners:
                listener()


def _sighting(seen: Seen, size: int) -> Sighting:
    if not {*(record[0] for record in seen.records), *seen.pids, *seen.lost} <= set(range(size)):
        raise WireError("reported on a rank that its gang does not have")
    try:
        records = tuple(
            Record(rank, number, moment, event, after_kill)
            for rank, number, moment, line, after_kill in seen.records
            if (event := decode(line)) is not None
        )
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise WireError("sent an event that cannot be read") from None
    return Sighting(records, seen.pids, seen.lost, seen.gone, seen.lag)


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text[:2000])
