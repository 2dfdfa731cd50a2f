"""A cluster whose workers say what a test tells them to, and a real service on top of it."""

import contextlib
import copy
import textwrap
import time
from dataclasses import dataclass, field
from unittest import mock

from meshwright.events import Exited, ExpertLoads, Finished, Planned, Prepared, Scored, ScoredSample, Step
from meshwright.spec import JobPlan, parse_job, resolve
from meshwright.storage import StorageRoot
from meshwright_client import Client
from meshwright_service.cluster import Capacity, Node, Record, Sighting
from meshwright_service.jobs import Principal
from meshwright_service.scheduler import reconciler
from meshwright_service.server import Home, Ports, Service
from meshwright_service.store import Role
from tests.service.command_line import in_process

TOKEN = "a-token-for-tests"
ADMIN = Principal("admin", Role.ADMIN)
SCRIPT = {"entry": "mine:main"}
GIB = 2**30


def document(**sections):
    job = {
        "name": "tiny",
        "model": {"family": "llama", "layers": 1, "width": 32, "heads": 2, "mlp_width": 64},
        "data": {"train": "builtin:python-docs", "sequence_length": 16},
        "training": {"steps": 10, "batch_size": 16},
    }
    if "task" in sections:
        del job["model"], job["data"]
    if "script" in sections:
        job = {"name": "tiny"}
    for name, value in copy.deepcopy(sections).items():
        job[name] = {**job.get(name, {}), **value} if isinstance(value, dict) else value
    return job


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return str(folder)


def step(number, loss=1.0, **measures):
    return Step(number, loss, learning_rate=1e-3, gradient_norm=0.5, tokens_per_second=100.0, **measures)


def routed(number):
    """The two events of a logged step, where the layers 1 and 3 have four experts."""
    row = step(number, metrics={"balance_loss": 2.0}, expert_imbalance={1: 1.0, 3: 2.5})
    return row, ExpertLoads(number, [1, 3], [[4, 4, 4, 4], [number, 0, 10, 6 - number]])


GRPO = {
    "objective": {"kind": "grpo", "rewards": ["judge:is_right", "judge:is_short"]},
    "environment": {"variables": {"PYTHONPATH": "/judges"}},
}


def rewarded(number, prompt="What is 2 + 2?", answer="4", **measures):
    """The two events of a logged step of `GRPO`, with a tenth of its number as the reward."""
    metrics = {"reward": number / 10, "answer_length": 20.0 - number, "kl": 0.0, "reward_is_right": 0.5}
    samples = [
        ScoredSample(prompt, "Let me think", {"is_right": 0.0, "is_short": None}, 0.0, -1.0, True),
        ScoredSample(prompt, answer, {"is_right": 1.0, "is_short": 0.5}, 1.5, 1.0, False),
        *[ScoredSample("And 1 + 1?", "", {"is_right": 0.0, "is_short": 1.0}, 1.0, 0.0, False)] * 2,
    ]
    return step(number, -1e-9, metrics=metrics, **measures), Scored(number, samples)


def plan(**changes):
    """As a worker reports it. Its choices are those that `resolve` makes for `document()` on one CPU."""
    setup = {"remat": "none", "microbatch_size": 16, "fits": True, "collective_bytes": 3 * 2**20}
    other = {"mesh": {"data": 2, "fsdp": 1, "tensor": 1}, "peak_bytes": 7 * GIB, "step_seconds": 0.625}
    values = {
        **setup,
        "mesh": {"data": 1, "fsdp": 1, "tensor": 1},
        "accelerator": "cpu",
        "devices": 1,
        "peak_bytes": 6 * GIB,
        "limit_bytes": 8 * GIB,
        "memory": {"parameters": 2 * GIB, "optimizer": 4 * GIB},
        "step_seconds": 0.5,
        "compute_seconds": 0.375,
        "waiting_seconds": 0.125,
        "total_seconds": 5.0,
        "flops": 2e12,
        "mfu": 0.425,
        "tokens_per_second": 1024.0,
        "collectives": [
            {"kind": "all-gather", "axes": ["data", "fsdp"], "count": 12, "bytes": 3 * 2**20, "seconds": 0.25}
        ],
        "alternatives": [{**setup, **other, "why": "25% slower"}],
    }
    return JobPlan.model_validate(values | changes).model_dump(mode="json")


def cpu_node(name="a", cpus=2):
    return Node(name, f"host-{name}", cpus, cpus)


def gpu_node(name, chips=8, accelerator="h100"):
    return Node(name, f"host-{name}", 8, 8, accelerator, chips, chips)


def tpu_slice(name, topology="4x4", hosts=4, chips=4):
    return [
        Node(f"{name}{place}", f"host-{name}{place}", 8, 8, "v6e", chips, chips, name, topology, place)
        for place in range(hosts)
    ]


def wait_for(condition, seconds=120):
    deadline, pause = time.monotonic() + seconds, 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause := min(2 * pause, 0.02))
    return value


class FakeGang:
    def __init__(self, gang, work, announce):
        self.gang, self.assignment, self.code, self._announce = (
            gang,
            work.assignment,
            work.read_code(),
            announce,
        )
        self.records, self.lost, self.held, self.lag = [], {}, work.held, 0.0
        self.withheld = work.withheld

    def emit(self, *events, rank=0, at=None, after_kill=False):
        for event in events:
            number = sum(record.rank == rank for record in self.records)
            moment = len(self.records) if at is None else at
            self.records = [*self.records, Record(rank, number, moment, event, after_kill)]
        self._announce()

    def prepare(self, **training):
        spec = parse_job(self.assignment.spec, may_be_prepared=True)
        self.emit(
            Prepared(resolve(spec.replace("training", **training) if training else spec).document()),
            Exited(0),
        )

    def finish(self, step, stopped=False):
        for rank in range(len(self.gang.ranks)):
            self.emit(Finished(step, stopped), Exited(0), rank=rank)

    def obey_kill(self):
        for rank in range(len(self.gang.ranks)):
            self.emit(Exited(-9), rank=rank, after_kill=True)


class FakeCluster:
    def __init__(self, nodes=None, embedded=True):
        self.nodes, self.embedded = nodes or [cpu_node()], embedded
        self.gangs, self._listeners, self.refused = {}, [], frozenset()

    def gang_of(self, job_id, action):
        found = (fake for name, fake in list(self.gangs.items()) if name.startswith(job_id))
        return next((fake for fake in found if fake.gang.action == action), None)

    def capacity(self):
        return Capacity(tuple(self.nodes), can_grow=not self.embedded, refused=self.refused)

    def listen(self, listener):
        self._listeners.append(listener)

    def launch(self, gang, work):
        self.gangs[gang.name] = FakeGang(gang, work, self._announce)

    def follow(self, gang, work):
        if (fake := self.gangs.get(gang.name)) is None:
            return Sighting(gone=True)
        fake.gang, fake.held = gang, work.held
        # Every record comes again on every pass, which a real cluster may also do.
        pids = {rank: 100 + rank for rank in range(len(gang.ranks))}
        return Sighting(tuple(fake.records), pids, fake.lost, lag=fake.lag)

    def keep_only(self, names):
        self.gangs = {name: fake for name, fake in self.gangs.items() if name in names}

    async def profile(self, gang, rank, seconds):
        self.profiled = (rank, seconds)
        if isinstance(self.profile_pieces, Exception):
            raise self.profile_pieces
        for piece in self.profile_pieces:
            yield piece

    def ask_for(self, needs):
        self.needs = list(needs)

    def check(self):
        """It is never lost."""

    def _announce(self):
        for listener in self._listeners:
            listener()


@dataclass
class Served:
    cluster: FakeCluster
    ports: Ports
    client: Client
    members: list[Client] = field(default_factory=list)

    def member(self, name, **settings):
        """Adds a user, and returns their client."""
        self.members.append(Client(self.ports.api_address, self.client.users.add(name, **settings).token))
        return self.members[-1]

    def command(self, *arguments):
        return in_process(*arguments, MESHWRIGHT_ADDRESS=self.ports.api_address, MESHWRIGHT_TOKEN=TOKEN)

    def gang(self, job, action="train"):
        return wait_for(lambda: self.cluster.gang_of(job.id, action))

    def start(self, **sections):
        """Submits a job, and returns it with the gang that trains it."""
        job = self.client.submit(document(**sections))
        self.gang(job, "prepare").prepare()
        return job, self.gang(job)

    def planned(self, values, force=False, **sections):
        """A job that was prepared with a plan, and has ended."""
        job = self.client.submit(document(**sections), force=force)
        preparing = self.gang(job, "prepare")
        preparing.emit(Planned(values))
        preparing.prepare()
        self.gang(job).finish(10)
        job.wait(60)
        return job

    def finished(self, *events, **sections):
        job, gang = self.start(**sections)
        gang.emit(*events)
        gang.finish(0 if "script" in sections else 10)
        job.wait(60)
        return job


@contextlib.contextmanager
def serving(folder, cluster=None, hosts=frozenset()):
    cluster = cluster or FakeCluster()
    with (
        # The pause lets real workers' news gather. Here each piece would only wait for it.
        mock.patch.object(reconciler, "_PAUSE_SECONDS", 0.005),
        Home(folder) as home,
        Ports("127.0.0.1", 0, 0) as ports,
        Service(home.store, cluster, StorageRoot(folder), ports, TOKEN, allowed_hosts=hosts),
        Client(ports.api_address, TOKEN) as client,
    ):
        yield (served := Served(cluster, ports, client))
        for member in served.members:
            member.close()
