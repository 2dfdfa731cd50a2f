"""The scheduler with a real store, a fake cluster and a fake clock, one pass at a time."""

from meshwright.events import Progress, Started
from meshwright.spec import parse_job, resolve_resources
from meshwright_service.scheduler import Scheduler, request_stop
from meshwright_service.store import Job, Role, Update, User
from tests.service.fakes import FakeCluster, document, step


class World:
    def __init__(self, store):
        self.store, self.now = store, 0.0
        self.restart(FakeCluster())

    def restart(self, cluster):
        self.cluster = cluster
        self.scheduler = Scheduler(self.store, cluster, "/compiled", lambda: self.now)

    def settle(self):
        for _ in range(3):
            self.scheduler.reconcile()

    def submit(self, name, hosts=2, sections=None, **fields):
        sections = {
            **(sections or {}),
            "resources": {"hosts": hosts, **(sections or {}).get("resources", {})},
        }
        start = {"start_from": {"path": fields["source"]}} if "source" in fields else {}
        sections |= {} if "script" in sections else {"checkpoint": {"directory": f"/{name}", **start}}
        spec = resolve_resources(parse_job(document(**sections))).document()
        self.store.create(Update(Job(name, spec, spec, f"/{name}", self.now, self.now, **fields), self.now))
        self.settle()

    def queue(self, name, hosts=2, **fields):
        self.submit(name, hosts, **fields)
        self.cluster.gang_of(name, "prepare").prepare()
        self.settle()
        return self.cluster.gang_of(name, "train")

    def add_users(self, **quotas):
        for name, quota in quotas.items():
            self.store.users.put(User(name, Role.MEMBER, quota), None)

    def run(self, name, hosts=2, owner="admin", **sections):
        self.queue(name, hosts, sections=sections, owner=owner)
        return self.start(name)

    def start(self, name, at=0):
        self.settle()
        gang = self.cluster.gang_of(name, "train")
        gang.emit(Started(at), step(at + 1))
        self.settle()
        return gang

    def wait(self, seconds, gang=None, positions=()):
        """Lets time pass. Each rank of `gang` that has a position sends heartbeats from there."""
        for _ in range(0, seconds, 5):
            for rank, position in enumerate(positions):
                gang.emit(*[Progress(*position)] if position else [], rank=rank)
            self.scheduler.reconcile()
            self.now += 5
        self.settle()

    def reason(self, name):
        self.settle()
        return self.store.job(name).reason

    def stop(self, name, now=False):
        update = Update(self.store.job(name), self.now)
        request_stop(update, now)
        self.store.save(update)
        self.settle()

    def state(self, name):
        self.settle()
        job = self.store.job(name)
        return f"{job.state} {job.reason_code}".strip()
