"""The relay's process for one connection. It joins Ray, and does there what the service says."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import logging
import os
import socket
import sys
import threading
from collections.abc import AsyncIterator, Awaitable

from pydantic import validate_call

from meshwright.events import encode
from meshwright.launch import Assignment
from meshwright.launch.profiles import ProfileError
from meshwright.spec import InputError
from meshwright_service.cluster import Capacity, Cluster, ClusterError, Sighting, Work, connect
from meshwright_service.jobs import Conflict, checkpoints
from meshwright_service.relay.messages import (
    Answer,
    Call,
    Farewell,
    FromService,
    NextPiece,
    Open,
    Orders,
    Report,
    Seen,
)
from meshwright_service.relay.wire import SILENCE_SECONDS, Wire, WireError
from meshwright_service.store import Gang

_LOG = logging.getLogger(__name__)
_IDLE_SECONDS = 0.25
_PAUSE_SECONDS = 0.01
# So many, since one that reads a bucket or waits for a mount is gone for long.
_THREADS = 64


class Session:
    def __init__(self, wire: Wire, cluster: Cluster) -> None:
        self._wire, self._cluster = wire, cluster
        self._gangs: dict[str, tuple[Gang, Work]] = {}
        self._knows_its_gangs = False
        self._orders_sent_at = 0.0
        self._told_capacity: Capacity | None = None
        self._told: dict[str, object] = {}
        self._profiles: dict[int, tuple[str, AsyncIterator[bytes]]] = {}
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS, "disk")
        self._answering: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Until the service is gone, with WireError, or Ray is, with ClusterError."""
        loop, due = asyncio.get_running_loop(), asyncio.Event()
        inbox: list[tuple[FromService, bytes] | WireError] = []

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # News may come after the loop has closed.
                loop.call_soon_threadsafe(due.set)

        def read() -> None:
            try:
                while True:
                    inbox.append(self._wire.receive())
                    wake()
            except WireError as error:
                inbox.append(error)
                wake()

        self._cluster.listen(wake)
        threading.Thread(target=read, name="service", daemon=True).start()
        while True:
            due.clear()
            while inbox:
                if isinstance(inbox[0], WireError):
                    raise inbox[0]
                self._obey(*inbox[0])
                del inbox[0]
            self._cluster.check()
            self._wire.send(self._report())
            await asyncio.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(due.wait(), _IDLE_SECONDS)

    def _obey(self, message: FromService, attachment: bytes) -> None:
        match message:
            case Open():
                self._open(message, attachment)
            case Orders():
                self._take_orders(message)
            case Call() | NextPiece():
                work = self._call(message) if isinstance(message, Call) else self._next_piece(message)
                self._answering.add(task := asyncio.create_task(self._answer(message.id, work)))
                task.add_done_callback(self._answering.discard)

    def _open(self, message: Open, code: bytes) -> None:
        # The code is read once, and is too large to keep for as long as the gang runs.
        assignment, read_once = Assignment.decode(message.assignment), [code].pop
        work = Work(assignment, read_once, message.held, environment=message.secrets)
        self._gangs[message.gang.name] = message.gang, work
        (self._cluster.launch if message.is_new else self._cluster.follow)(message.gang, work)

    def _take_orders(self, orders: Orders) -> None:
        self._orders_sent_at = orders.sent_at
        if orders.needs is not None:
            self._cluster.ask_for(orders.needs)
        if orders.gangs is None:
            return
        before, self._gangs = self._gangs, {}
        for name, wanted in orders.gangs.items():
            gang, work = before[name]
            pairs = zip(gang.ranks, wanted.cursors, strict=True)
            ranks = tuple(dataclasses.replace(rank, cursor=cursor) for rank, cursor in pairs)
            gang = dataclasses.replace(gang, order=wanted.order, ranks=ranks)
            self._gangs[name] = gang, dataclasses.replace(work, held=wanted.held)
        self._profiles = {key: each for key, each in self._profiles.items() if each[0] in self._gangs}
        self._knows_its_gangs = True
        self._cluster.keep_only(self._gangs.keys())

    def _report(self) -> Report:
        sightings = {name: self._cluster.follow(*pair) for name, pair in self._gangs.items()}
        if self._knows_its_gangs:
            self._cluster.keep_only(self._gangs.keys())  # It also counts the gangs that have a backlog.
        told, self._told = self._told, {name: _gist(each) for name, each in sightings.items()}
        changed = {
            name: _seen(each) for name, each in sightings.items() if self._told[name] != told.get(name)
        }
        before, self._told_capacity = self._told_capacity, self._cluster.capacity()
        return Report(
            self._orders_sent_at, None if self._told_capacity == before else self._told_capacity, changed
        )

    async def _answer(self, id: int, work: Awaitable[tuple[object, bytes]]) -> None:
        attachment = b""
        try:
            value, attachment = await work
            answer = Answer(id, value)
        except (Conflict, InputError, ProfileError) as error:
            answer = Answer(id, error=str(error), is_bad_input=isinstance(error, InputError))
        except Exception:
            _LOG.exception("A request of the service failed.")
            answer = Answer(id, error="The relay met an error of its own. Its output has the traceback.")
        with contextlib.suppress(WireError):  # The next report meets it too.
            self._wire.send(answer, attachment)

    async def _call(self, call: Call) -> tuple[object, bytes]:
        function = validate_call(checkpoints.ON_DISK[call.function])
        with checkpoints.as_conflict():
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, function, *call.arguments), b""

    async def _next_piece(self, request: NextPiece) -> tuple[None, bytes]:
        if request.gang not in self._gangs:
            raise ProfileError("The worker ended before its profile was fetched.")
        if request.profile not in self._profiles:
            pieces = self._cluster.profile(self._gangs[request.gang][0], request.rank, request.seconds)
            self._profiles[request.profile] = request.gang, pieces
        return None, await anext(self._profiles[request.profile][1], b"")


def _gist(sighting: Sighting) -> object:
    """Equal for two sightings if the second has nothing new."""
    numbers = [(record.rank, record.number) for record in sighting.records]
    return numbers, dict(sighting.pids), dict(sighting.lost), sighting.gone, round(sighting.lag, 1)


def _seen(sighting: Sighting) -> Seen:
    records = tuple((x.rank, x.number, x.time, encode(x.event), x.after_kill) for x in sighting.records)
    return Seen(records, dict(sighting.pids), dict(sighting.lost), sighting.gone, sighting.lag)


def main(ray_address: str, store_id: str, descriptor: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    os.set_inheritable(int(descriptor), False)
    wire = Wire(socket.socket(fileno=int(descriptor)), FromService)
    wire.wait_at_most(SILENCE_SECONDS)
    try:
        with connect(store_id, ray_address, 0, False) as cluster, contextlib.suppress(WireError):
            asyncio.run(Session(wire, cluster).run())
    except (ClusterError, InputError) as error:
        _LOG.warning("%s", error)
        with contextlib.suppress(WireError):
            wire.send(Farewell(str(error)))
    # A thread may wait for a disk, and Python's teardown crashes on a Ray whose head is lost.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
