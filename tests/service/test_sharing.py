"""Seeded histories of jobs that share checkpoint directories, against a model of what may be deleted.

The operations, the scheduler, the store and the directories are real. The workers only save no arrays.
"""

import asyncio
import collections
import contextlib
import dataclasses
import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest

from meshwright.events import Exited, Failed, Prepared, Saved, Started
from meshwright.spec import InputError, parse_job, resolve
from meshwright.storage import CheckpointDirectory, CheckpointError, Manifest, StorageRoot
from meshwright.worker.prepare import prepare
from meshwright_service.jobs import Operations
from meshwright_service.jobs.errors import Conflict
from meshwright_service.scheduler import Scheduler
from meshwright_service.store import Order, Store
from tests.service.fakes import ADMIN, SCRIPT, TOKEN, FakeCluster, cpu_node, document

ACTIONS = {"submit": 3, "branch": 2, "work": 24, "stop": 1, "kill": 1, "resume": 4, "delete": 3}
LENGTH = 250


@dataclass(frozen=True)
class Save:
    """The model's record of a checkpoint. `parent` is the one that its training went on from."""

    job: str
    step: int
    number: int
    parent: Path | None
    is_for_good: bool


class History:
    def __init__(self, folder, store, draw):
        self.folder, self.store, self.draw = folder, store, draw
        self.cluster = FakeCluster([cpu_node(cpus=2)])
        self.jobs = Operations.on(store, self.cluster, StorageRoot(folder), TOKEN).jobs
        self.scheduler = Scheduler(store, self.cluster, "/compiled")
        self.saves, self.workers, self.sources, self.ids = {}, {}, {}, []
        self.seen = collections.Counter()

    async def act(self):
        """Each action returns the checkpoints that it may delete."""
        (name,) = self.draw.choices(list(ACTIONS), list(ACTIONS.values()))
        before, allowed = self.on_disk(), set()
        with contextlib.suppress(Conflict, InputError, CheckpointError):
            allowed = await getattr(self, name)() or set()
        for _ in range(2):
            self.scheduler.reconcile()
        gone = before - self.on_disk()
        assert gone <= allowed, f"{name} deleted {[(str(x), self.saves[x]) for x in gone - allowed]}"
        self.seen[f"deleted by {name}"] += len(gone)

    def on_disk(self):
        return {manifest.parent for manifest in self.folder.glob("run-*/*/*/manifest.json")}

    def pick(self, ended):
        found = [job for job in map(self.store.job, self.ids) if job.state.ended == ended]
        if not found:
            raise Conflict("There is no such job.")
        return self.draw.choice(found)

    def needed(self):
        """By the live jobs that start from them, whose own directories have nothing to go on from."""
        filled = {str(path.parents[1]) for path in self.on_disk()}
        waiting = {job.id for job in self.store.live_jobs() if job.directory not in filled}
        return {path for id, path in self.sources.items() if id in waiting}

    def retention(self):
        return {"keep": self.draw.randint(1, 3), "keep_every_steps": self.draw.choice([None, None, 3, 4])}

    async def submit(self, **checkpoint):
        spec = document(
            task=SCRIPT | {"args": {"size": self.draw.choice([1, 1, 1, 2])}},
            training={"steps": self.draw.randint(2, 24), "seed": self.draw.choice([0] * 7 + [1])},
            checkpoint={"directory": f"{self.folder}/run-{self.draw.randrange(3)}", **self.retention()}
            | checkpoint,
        )
        self.ids.append((await self.jobs.submit(ADMIN, json.dumps(spec))).id)

    async def branch(self):
        if found := sorted(self.on_disk()):
            path = self.draw.choice([source := self.draw.choice(found), source, source.parents[1]])
            await self.submit(
                directory=f"{self.folder}/run-{self.draw.randrange(6)}",
                start_from={"path": str(path), "weights_only": self.draw.random() < 0.5},
            )
            self.sources[self.ids[-1]] = path

    async def stop(self):
        self.jobs.stop(ADMIN, self.pick(ended=False).id, now=self.draw.random() < 0.5)

    async def kill(self):
        if (gang := self.pick(ended=False).gang) and gang.action == "train":
            self.cluster.gangs[gang.name].emit(Exited(-9))

    async def resume(self):
        job = self.pick(ended=True)
        steps = [
            self.saves[path].step for path in sorted(self.on_disk()) if path.is_relative_to(job.directory)
        ]
        overrides = {f"checkpoint.{key}": value for key, value in self.retention().items()}
        overrides["training.steps"] = job.step + self.draw.randint(0, 8)
        await self.jobs.resume(
            ADMIN, job.id, self.draw.choice([None, self.draw.choice(steps or [None])]), json.dumps(overrides)
        )

    async def delete(self):
        job, with_checkpoints = self.pick(ended=True), self.draw.random() < 0.6
        there = {path for path in self.on_disk() if path.is_relative_to(job.directory)}
        is_shared = any(
            other != job.id and self.store.job(other).directory == job.directory for other in self.ids
        )
        is_needed = any(path.is_relative_to(job.directory) for path in self.needed())
        self.seen["deletions of what is needed"] += is_needed and with_checkpoints
        await self.jobs.delete(ADMIN, job.id, with_checkpoints)
        self.ids.remove(job.id)
        if not with_checkpoints or is_shared or is_needed:
            return set()
        last = max((save.number for save in self.saves.values() if save.job == job.id), default=-1)
        self.seen["spared by deletion"] += sum(self.saves[path].number > last for path in there)
        return {path for path in there if self.saves[path].number <= last}

    async def work(self):
        """One job's worker takes its next step."""
        if not self.cluster.gangs:
            return set()
        name, fake = self.draw.choice(list(self.cluster.gangs.items()))
        if fake.gang.order is Order.KILL:
            fake.obey_kill()
        elif name not in self.workers:
            self.begin(name, fake)
        elif (worker := self.workers[name]).step >= worker.spec.steps:
            fake.finish(worker.step)
        elif fake.gang.order is Order.SAVE_AND_STOP:
            fake.finish(worker.step, stopped=True)
        else:
            return self.save(worker, fake)
        return set()

    def begin(self, name, fake):
        spec, job = parse_job(fake.assignment.spec, may_be_prepared=True), fake.assignment.job
        try:
            if fake.gang.action == "train":
                claim = CheckpointDirectory(spec.checkpoint.directory).claim(
                    None, job, fake.assignment.attempt
                )
            chosen = prepare(spec, None, fake.assignment.from_step)
        except (InputError, CheckpointError) as error:
            fake.emit(Failed("bad_input", str(error)), Exited(2))
            return
        if fake.gang.action == "prepare":
            fake.emit(Prepared(resolve(chosen.spec, chosen.previous).document()), Exited(0))
            return
        start = chosen.start
        own = start.checkpoint if start and not start.is_borrowed else None
        step = start.step if start else 0
        if step < chosen.spec.steps:
            claim.start_from(own)
        claim = dataclasses.replace(claim, held=lambda: fake.held)
        self.workers[name] = Worker(job, chosen.spec, claim, step, own and Path(str(own.path)))
        self.seen["went on with another job's run"] += (
            bool(own) and self.saves[Path(str(own.path))].job != job
        )
        fake.emit(Started(step, bool(start and start.is_borrowed)))

    def save(self, worker, fake):
        worker.step += 1
        options, path = worker.spec.checkpoint, Path(str(worker.claim.checkpoint(worker.step).path))
        is_for_good = bool(options.keep_every_steps) and worker.step % options.keep_every_steps == 0
        number = max((save.number for save in self.saves.values()), default=0) + 1
        self.saves[path] = Save(worker.job, worker.step, number, worker.last, is_for_good)
        path.mkdir()
        worker.claim.commit(Manifest(worker.step, worker.spec.document(), worker.step, "", {}, {}))
        worker.last, run, there = path, [], self.on_disk()
        while path:
            if path in there:
                run.append(path)
            path = self.saves[path].parent
        old, needed = set(run[options.keep :]), self.needed()
        self.seen["kept for good from another job"] += sum(
            self.saves[x].is_for_good and self.saves[x].job != worker.job for x in old
        )
        self.seen["held from retention"] += len(old & needed)
        kept = worker.claim.prune(options.keep, options.keep_every_steps)
        fake.emit(Saved(worker.step, str(worker.last), 0, kept))
        return {x for x in old - needed if not self.saves[x].is_for_good}


@dataclass
class Worker:
    job: str
    spec: object
    claim: object
    step: int
    last: Path | None


async def live_through(seed, folder):
    folder.mkdir()
    with contextlib.closing(Store(folder / "store")) as store:
        history = History(folder, store, random.Random(seed))
        for _ in range(LENGTH):
            await history.act()
        assert not any(store.job(id).reason_code == "service_error" for id in history.ids)
        return history.seen


@pytest.mark.parametrize(
    "seeds", [range(5), pytest.param(range(5, 100), marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_no_checkpoint_goes_unless_its_own_jobs_retention_or_deletion_allows_it(tmp_path, seeds):
    seen = sum(
        (asyncio.run(live_through(seed, tmp_path / str(seed))) for seed in seeds), collections.Counter()
    )
    print(seen)
    assert set(seen) == {
        "deleted by work",
        "deleted by delete",
        "went on with another job's run",
        "kept for good from another job",
        "held from retention",
        "deletions of what is needed",
        "spared by deletion",
    }
