"""The scheduler's pure core, driven through random histories."""

import collections
import dataclasses
import functools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from meshwright.events import Exited, Failed, Finished, Progress, Saved, Started
from meshwright.spec import parse_job, resolve, resolve_resources
from meshwright_service.cluster import Capacity, Record, Sighting
from meshwright_service.scheduler import Shares, request_stop
from meshwright_service.scheduler.decision import decide
from meshwright_service.store import Job, Order, Recovery, State, Update
from tests.service.fakes import SCRIPT, cpu_node, document, step

LARGEST = 4
NEVER = {"max_retries": 1000, "start_timeout_seconds": 1e9, "step_timeout_seconds": 1e9}
choice = st.integers(0, 1000)


@functools.cache
def spec_of(hosts, priority, kind):
    resources = {"hosts": hosts, **({"min_hosts": 1} if kind == "elastic" else {})}
    sections = (
        {"script": SCRIPT}
        if kind == "script"
        else {"training": {"batch_size": 12}, "checkpoint": {"directory": "/run"}}
    )
    job = document(resources=resources, priority=priority, recovery=NEVER, **sections)
    return resolve(resolve_resources(parse_job(job))).document()


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.jobs, self.now = {}, 0.0
        self.nodes = {name: cpu_node(name, 2) for name in ("n0", "n1")}
        self.records, self.lost = collections.defaultdict(list), collections.defaultdict(dict)
        self.names = iter(range(2, 10**6))

    def live(self):
        return [job for job in self.jobs.values() if not job.state.ended]

    def pick(self, number):
        gangs = [job.gang for job in self.live() if job.gang]
        return gangs[number % len(gangs)] if gangs else None

    def emit(self, gang, rank, *events):
        records = self.records[gang.name]
        for event in events:
            number = sum(record.rank == rank for record in records)
            records.append(Record(rank, number, self.now, event, gang.order is Order.KILL))

    def decide(self, sightings):
        return decide(
            self.live(), sightings, Capacity(tuple(self.nodes.values()), True), Shares(), self.now, False
        )

    def run_pass(self):
        # All that was ever said comes again, and from gangs that ended long ago too.
        names = {*self.records, *self.lost}
        everything = {name: Sighting(tuple(self.records[name]), lost=self.lost[name]) for name in names}
        fresh = {
            gang.name: Sighting(
                tuple(r for r in self.records[gang.name] if r.number >= gang.ranks[r.rank].cursor),
                lost=self.lost[gang.name],
            )
            for gang in (job.gang for job in self.live() if job.gang)
        }
        updates = self.decide(everything)
        assert updates == self.decide(fresh), "a stale event changed something"
        for update in updates:
            before, job = self.jobs[update.job.id], update.job
            if job.gang and job.gangs > before.gangs:
                assert not any(self.nodes[rank.node].draining for rank in job.ranks)
            self.jobs[job.id] = job

    def obey(self):
        """Every gang does as it is told, and none finishes its job."""
        for job in self.live():
            if (gang := job.gang) is None:
                continue
            for index, rank in enumerate(gang.ranks):
                if rank.exited or index in self.lost[gang.name]:
                    continue
                if gang.order is Order.KILL:
                    self.emit(gang, index, Exited(-9))
                elif gang.order is Order.SAVE_AND_STOP:
                    self.emit(gang, index, Finished(job.step, stopped=True), Exited(0))
                elif job.state is State.STARTING and index == 0:
                    self.emit(gang, index, Started(job.step))

    def finish_job(self, gang):
        for index in range(len(gang.ranks)):
            self.emit(gang, index, Finished(10, stopped=False), Exited(0))

    @rule(
        hosts=st.integers(1, LARGEST),
        priority=st.sampled_from([0, 0, 1]),
        kind=st.sampled_from(["fixed", "fixed", "elastic", "script"]),
    )
    def submit(self, hosts, priority, kind):
        name, spec = f"j{len(self.jobs)}", spec_of(hosts, priority, kind)
        self.jobs[name] = Job(
            name, spec, spec, name, self.now, self.now, State.QUEUED, recovery=Recovery(spec)
        )
        self.run_pass()

    @rule(seconds=st.sampled_from([0, 1, 11, 700]), obeys=st.booleans())
    def time_passes(self, seconds, obeys):
        self.now += seconds
        if obeys:
            self.obey()
        self.run_pass()

    @rule(
        number=choice,
        rank=choice,
        event=st.sampled_from(
            [
                Exited(-9),
                Failed("worker_error", "A peer is gone."),
                Failed("user_error", "A bug."),
                Progress("stepping", 3, preempted=True),
                Saved(3, "/3", 1, [3]),
                step(4),
            ]
        ),
    )
    def a_worker_speaks(self, number, rank, event):
        if gang := self.pick(number):
            self.emit(gang, rank % len(gang.ranks), event)
        self.run_pass()

    @rule(number=choice, event=st.sampled_from([Exited(-9), Finished(10, False), Started(0), step(9)]))
    def an_old_attempt_speaks(self, number, event):
        if old := sorted(self.records.keys() - {job.gang.name for job in self.live() if job.gang}):
            records = self.records[old[number % len(old)]]
            records.append(Record(0, len(records), self.now, event))
        self.run_pass()

    @rule(number=choice)
    def a_job_finishes(self, number):
        if gang := self.pick(number):
            self.finish_job(gang)
        self.run_pass()

    @rule(number=choice, now=st.booleans())
    def a_user_stops(self, number, now):
        if live := self.live():
            request_stop(update := Update(live[number % len(live)], self.now), now)
            self.jobs[update.job.id] = update.job

    @rule(number=choice, change=st.sampled_from(["joins", "drains", "dies"]))
    def a_node_changes(self, number, change):
        if change == "joins" or not self.nodes:
            self.add_node(1 + number % 2)
        elif change == "drains":
            node = list(self.nodes.values())[number % len(self.nodes)]
            self.nodes[node.id] = dataclasses.replace(node, draining=True)
        else:
            gone = self.nodes.pop(list(self.nodes)[number % len(self.nodes)])
            for job in self.live():
                for index in (index for index, rank in enumerate(job.ranks) if rank.node == gone.id):
                    self.lost[job.gang.name][index] = "The node died."
        self.run_pass()

    def add_node(self, cpus):
        node = cpu_node(f"n{next(self.names)}", cpus)
        self.nodes[node.id] = node

    @invariant()
    def no_host_goes_twice_and_a_job_has_all_of_a_size_or_none(self):
        used = collections.Counter(rank.node for job in self.live() for rank in job.ranks)
        assert all(used[name] <= node.cpus for name, node in self.nodes.items())
        assert all(len(job.ranks) in (0, job.spec["resources"]["hosts"]) for job in self.live())
        assert not any(job.gang for job in self.jobs.values() if job.state.ended)

    def teardown(self):
        """Each job runs once those ahead are done, though later ones never end and more keep coming."""
        while sum(node.cpus for node in self.nodes.values() if not node.draining) < LARGEST:
            self.add_node(1)
        for name in [job.id for job in sorted(self.live(), key=lambda job: -job.priority)]:
            self.submit(1, 0, "fixed")
            for _ in range(8):
                for job in self.live():
                    if job.gang and job.state is State.RUNNING and (job.id == name or job.is_script):
                        self.finish_job(job.gang)
                self.time_passes(700, obeys=True)
                self.no_host_goes_twice_and_a_job_has_all_of_a_size_or_none()
                if self.jobs[name].state.ended:
                    break
            assert self.jobs[name].state.ended, f"{name} starves: {self.jobs[name].reason}"


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=60, stateful_step_count=40, deadline=None)
