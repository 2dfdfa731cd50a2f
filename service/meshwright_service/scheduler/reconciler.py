"""The loop around the core: read the store and the cluster, decide, commit, and only then act."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import sqlite3
import time
from collections.abc import Callable, Sequence, Set

from meshwright.launch import Assignment
from meshwright_service.cluster import Cluster, Sighting, Work
from meshwright_service.scheduler.avoidance import mark_avoided
from meshwright_service.scheduler.decision import decide
from meshwright_service.scheduler.ending import alone, failure_of
from meshwright_service.scheduler.holds import held_in
from meshwright_service.scheduler.needs import needs_of
from meshwright_service.scheduler.shares import Shares
from meshwright_service.store import Gang, Job, Order, State, Store, StoreError, StoreFull, Update

_LOG = logging.getLogger(__name__)
_IDLE_SECONDS = 1.0
_PAUSE_SECONDS = 0.05
_SHORT_PAUSE_SECONDS = 0.005
_RETRY_SECONDS = 2.0
_LONGEST_GAP_SECONDS = 60.0


class Scheduler:
    """Keeps nothing of jobs but what is in the store, so the first pass after a restart is like any other."""

    def __init__(
        self,
        store: Store,
        cluster: Cluster,
        compile_cache: str,
        clock: Callable[[], float] = time.time,
        other_gangs: Set[str] = frozenset(),
    ) -> None:
        """`other_gangs` names those that belong to no job, and may change between passes."""
        self._other_gangs = other_gangs
        self._store, self._cluster, self._compile_cache, self._clock = store, cluster, compile_cache, clock
        self._watching_since = self._last_pass = clock()
        self.passed_at = time.monotonic()
        """When a pass last went through."""
        self._is_killing = False
        """Whether a gang has just been told to end, for which a restart or the queue may be waiting."""
        self.draining = False
        """Set it to have every job save and give up its hosts, to go on under the next service."""

    def reconcile(self) -> bool:
        """Returns whether all that it decided is stored. What is not comes up again in the next pass."""
        self._store.tend()
        jobs, sightings = self._follow(self._store.live_jobs())
        capacity, now = self._cluster.capacity(), self._clock()
        capacity = dataclasses.replace(capacity, nodes=mark_avoided(capacity.nodes, self._store, now))
        # While this process was held up, as by a suspended machine, it could not have heard from any worker.
        if now - self._last_pass > _LONGEST_GAP_SECONDS:
            self._watching_since = now
        self._last_pass = now
        stored = {job.id: job for job in jobs}
        shares = Shares.of(self._store)
        for update in decide(jobs, sightings, capacity, shares, now, self.draining, self._watching_since):
            with contextlib.suppress(StoreFull):
                stored[update.job.id] = self._commit(stored[update.job.id], update)
        self._is_killing = any(_was_just_killed(job.gang, now) for job in stored.values() if job.gang)
        self._cluster.ask_for(needs_of(list(stored.values()), capacity, shares, now))
        gangs = {job.gang.name for job in stored.values() if job.gang}
        self._cluster.keep_only(gangs | set(self._other_gangs))
        return not self._store.trouble

    async def run(self) -> None:
        """Reconciles on every change and piece of news, until it is cancelled."""
        loop, due = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # News may come after the loop has closed.
                loop.call_soon_threadsafe(due.set)

        self._cluster.listen(wake)
        self._store.listen(lambda job_id: due.set())
        while True:
            due.clear()
            try:
                if self.reconcile():
                    self.passed_at = time.monotonic()
            except Exception:
                # Nothing was acknowledged, so the next pass sees the same news.
                _LOG.exception("The scheduler will try again.")
                await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.sleep(_SHORT_PAUSE_SECONDS if self._is_killing else _PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await due.wait()

    def _follow(self, jobs: Sequence[Job]) -> tuple[list[Job], dict[str, Sighting]]:
        """The jobs that are still live, and the news of their gangs."""
        readers, live, sightings = [job for job in jobs if job.needs_source], [], {}
        for job in jobs:
            if job.gang is None:
                live.append(job)
                continue
            with alone(update := Update(job, self._last_pass)):
                sightings[job.gang.name] = self._cluster.follow(*self._work(job, held_in(job, readers)))
            if update.job.state.ended:
                self._store.save(update, is_vital=True)
            else:
                live.append(job)
        return live, sightings

    def _commit(self, job: Job, update: Update) -> Job:
        """Stores an update of `job`, and then acts on it. Returns the job as it is stored."""
        try:
            if self._store.hide_some_steps(update):
                return job  # Its news comes again in the next pass.
            self._store.save(update, is_vital=self.draining or job.state is State.STOPPING)
            job, is_new = update.job, update.job.gangs > job.gangs
            if job.gang and is_new:
                self._cluster.launch(*self._work(job))
        except (StoreError, sqlite3.OperationalError):
            raise  # The store's own trouble is no job's.
        except Exception as error:
            self._store.save(update := failure_of(job, update.now, error), is_vital=True)
        return update.job

    def _work(self, job: Job, held: tuple[str, ...] = ()) -> tuple[Gang, Work]:
        assert job.gang is not None
        assignment = Assignment(
            job.gang.action,
            job.spec,
            None,
            job.from_step,
            self._compile_cache,
            is_prepared=not job.is_shrunk,
            force=job.force,
            job=job.id,
            attempt=job.attempt,
            logged_step=job.logged_step if job.attempt > 1 else None,
            links=job.recovery.links,
            until_step=job.until_step if job.gang.action == "train" else None,
            is_planned=job.gang.planned,
        )
        # A grant may have been taken back since the job was submitted.
        owner, names = self._store.users.even_if_removed(job.owner), job.spec["environment"]["secrets"]
        withheld = tuple(name for name in names if not owner.has_secret(name))
        return job.gang, Work(assignment, functools.partial(self._store.code, job.id), held, withheld)


def _was_just_killed(gang: Gang, now: float) -> bool:
    return gang.order is Order.KILL and now - (gang.ending_since or 0) < _IDLE_SECONDS
