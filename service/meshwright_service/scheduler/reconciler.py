"""The loop around the core: read the store and the cluster, decide, commit, and only then act."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Set

from meshwright.launch import Assignment
from meshwright_service.cluster import Cluster, Work
from meshwright_service.scheduler.avoidance import mark_avoided
from meshwright_service.scheduler.decision import decide
from meshwright_service.scheduler.elastic import sizes_of
from meshwright_service.store import Gang, Job, State, Store

_LOG = logging.getLogger(__name__)
_IDLE_SECONDS = 1.0
_PAUSE_SECONDS = 0.05
_RETRY_SECONDS = 2.0
_LONGEST_GAP_SECONDS = 60.0
_MOST_WISHES = 1000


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
        self.draining = False
        """Set it to have every job save and give up its hosts, to go on under the next service."""

    def reconcile(self) -> None:
        jobs = self._store.live_jobs()
        sightings = {job.gang.name: self._cluster.follow(*self._work(job)) for job in jobs if job.gang}
        gangs = {job.id: job.gang for job in jobs}
        capacity, now = self._cluster.capacity(), self._clock()
        capacity = dataclasses.replace(capacity, nodes=mark_avoided(capacity.nodes, self._store, now))
        # While this process was held up, as by a suspended machine, it could not have heard from any worker.
        if now - self._last_pass > _LONGEST_GAP_SECONDS:
            self._watching_since = now
        self._last_pass = now
        for update in decide(jobs, sightings, capacity, now, self.draining, self._watching_since):
            self._store.save(update)
            gangs[update.job.id] = update.job.gang
            if update.job.gang and update.job.gang.name not in sightings:
                self._cluster.launch(*self._work(update.job))
        self._cluster.keep_only({gang.name for gang in gangs.values() if gang} | set(self._other_gangs))
        wanting = [job for job in jobs if job.state not in (State.PREPARING, State.STOPPING)]
        wanting.sort(key=lambda job: (not job.ranks, -job.priority))
        self._cluster.ask_for([sizes_of(job)[0] for job in wanting[:_MOST_WISHES]])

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
                self.reconcile()
                self.passed_at = time.monotonic()
            except Exception:
                # A full disk, say. Nothing was acknowledged, so the next pass sees the same news.
                _LOG.exception("The scheduler will try again.")
                await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await due.wait()

    def _work(self, job: Job) -> tuple[Gang, Work]:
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
        )
        return job.gang, Work(assignment, functools.partial(self._store.code, job.id))
