"""The scheduler's own queue and life cycle, with workers that only take time."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from meshwright.events import Event, Exited, Finished, Saved, Started
from meshwright.spec import Document, parse_job, resolve, resolve_resources
from meshwright_service.cluster import Capacity, Node, Record, Sighting
from meshwright_service.scheduler import Reason, Shares
from meshwright_service.scheduler.changes import Changes
from meshwright_service.scheduler.life_cycle import advance
from meshwright_service.scheduler.observation import observe
from meshwright_service.scheduler.queue import admit
from meshwright_service.store import WAITING, Job, Order, RecentUse, Recovery, State, Update

START_SECONDS = 120.0
SAVE_SECONDS = 60.0
CHIPS_A_NODE = 8


def gpu_nodes(count: int) -> list[Node]:
    return [Node(f"n{n}", f"n{n}", 8, 8, "h100", CHIPS_A_NODE, CHIPS_A_NODE) for n in range(count)]


@functools.cache
def spec_of(chips: int, priority: int = 0, kind: str = "fixed") -> Document:
    """`kind` is `fixed`, `elastic` or `script`."""
    resources = {"accelerator": "h100", "hosts": max(chips // CHIPS_A_NODE, 1)}
    resources["devices_per_host"] = min(chips, CHIPS_A_NODE)
    if kind == "elastic":
        resources["min_hosts"] = 1
    work: Document = {"script": {"entry": "mine:main"}}
    if kind != "script":
        work = {
            "model": {"family": "llama", "layers": 1, "width": 256, "heads": 2},
            "data": {"train": "builtin:python-docs"},
            "training": {"steps": 1, "batch_size": 768},
            "checkpoint": {"directory": "/run"},
        }
    return resolve(
        resolve_resources(parse_job({"priority": priority, "resources": resources, **work}))
    ).document()


@dataclass(frozen=True)
class Displacement:
    time: float
    by: str
    job: str


class SimulatedCluster:
    def __init__(self, nodes: Sequence[Node], quotas: Mapping[str, int | None]) -> None:
        self.capacity, self.quotas, self.now = Capacity(tuple(nodes), can_grow=False), dict(quotas), 0.0
        self.jobs: dict[str, Job] = {}
        """The live ones, oldest first."""
        self.ended: list[Job] = []
        self.use: dict[tuple[str, bool], RecentUse] = {}
        self.displacements: list[Displacement] = []
        self.submitted = 0
        self._seconds_left: dict[str, float] = {}
        self._due: dict[str, float] = {}
        """By job, when its workers next have something to say."""

    @property
    def shares(self) -> Shares:
        return Shares(self.quotas, self.use)

    @property
    def holders(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.gang]

    @property
    def waiting(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.state in WAITING]

    @property
    def next_news(self) -> float:
        return min(self._due.values(), default=float("inf"))

    def submit(self, owner: str, spec: Document, seconds: float) -> str:
        name, self.submitted = f"j{self.submitted}", self.submitted + 1
        recovery = Recovery(spec)
        self.jobs[name] = Job(
            name, spec, spec, name, self.now, self.now, State.QUEUED, recovery=recovery, owner=owner
        )
        self._seconds_left[name] = seconds
        return name

    def finish_now(self, name: str) -> None:
        """Cuts a running job's work short."""
        self._seconds_left[name], self._due[name] = 0.0, self.now

    def seconds_to_news(self, job: Job) -> float:
        return self._due[job.id] - self.now

    def run_pass(self) -> None:
        """Takes the news that is due by now, and then has the queue decide."""
        for name in [name for name, due in self._due.items() if due <= self.now]:
            self._report(update := Update(self.jobs[name], self.now))
            self._keep(update.job)
        admit(changes := Changes(list(self.jobs.values()), self.now), self.capacity, self.shares)
        for update in changes.made():
            assert update.job.reason_code != Reason.SERVICE_ERROR, update.job.reason
            self._obey(self.jobs[update.job.id], update.job)
            self._keep(update.job)

    def _keep(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.state.ended:
            self.ended.append(self.jobs.pop(job.id))

    def _report(self, update: Update) -> None:
        job, gang = update.job, update.job.gang
        assert gang is not None
        del self._due[job.id]
        events: list[Event]
        if gang.order is Order.KILL:
            events = [Exited(-9)]
        elif gang.order is Order.SAVE_AND_STOP:
            events = [Saved(1, "", 0, [1]), Finished(1, stopped=True), Exited(0)]
        elif job.state is State.STARTING:
            events = [Started(job.recovery.saved_step)]
            self._due[job.id] = self.now + self._seconds_left[job.id]
        else:
            events = [Finished(1, stopped=False), Exited(0)]
        records = (
            Record(index, rank.cursor + number, self.now, event, gang.order is Order.KILL)
            for index, rank in enumerate(gang.ranks)
            for number, event in enumerate(events)
        )
        observe(update, Sighting(tuple(records)))
        advance(update, self.capacity, draining=False)
        if update.job.gang is None:
            used = self.use.get((job.owner, False), RecentUse())
            self.use[job.owner, False] = used.plus(job.chips, gang.launched_at, self.now)

    def _obey(self, before: Job, job: Job) -> None:
        if job.gangs > before.gangs:
            self._due[job.id] = self.now + START_SECONDS
        elif job.gang and job.gang.leaves_for and before.gang and not before.gang.leaves_for:
            if job.state is State.RUNNING:
                self._seconds_left[job.id] = max(self._due[job.id] - self.now, 0)
            self._due[job.id] = self.now + SAVE_SECONDS * (job.gang.order is Order.SAVE_AND_STOP)
            code, why = job.gang.leaves_for
            if code == Reason.DISPLACED:
                self.displacements.append(Displacement(self.now, why.split()[1], job.id))
