"""The scheduler's forecasts, made in a thread and no more often than a long queue allows."""

import asyncio
import time

from meshwright_service.cluster import Cluster
from meshwright_service.scheduler import Shares, Wait, displaced_by, forecast
from meshwright_service.store import Job, Store

_OLDEST_SECONDS = 5.0
_MOST_OF_THE_TIME = 0.05
_QUICK_SECONDS = 0.01


class Outlook:
    def __init__(self, store: Store, cluster: Cluster) -> None:
        self._store, self._cluster = store, cluster
        self._waits: dict[str, Wait] = {}
        self._made_at, self._took, self._has_changed = -_OLDEST_SECONDS, 0.0, True
        self._lock = asyncio.Lock()
        store.listen(self._note_change)

    async def waits(self) -> dict[str, Wait]:
        """For each waiting job by its id, in the order of the line."""
        async with self._lock:
            age = time.monotonic() - self._made_at
            is_affordable = self._took < max(_QUICK_SECONDS, _MOST_OF_THE_TIME * age)
            if age > _OLDEST_SECONDS or (self._has_changed and is_affordable):
                self._has_changed, began = False, time.monotonic()
                try:
                    state = self._store.live_jobs(), self._cluster.capacity(), Shares.of(self._store)
                    self._waits = await asyncio.to_thread(forecast, *state, time.time())
                except asyncio.CancelledError:
                    self._has_changed = True
                    raise
                self._made_at = time.monotonic()
                self._took = self._made_at - began
            return self._waits

    async def displaced_by(self, job: Job) -> list[Job]:
        others = [each for each in self._store.live_jobs() if each.gangs and each.id != job.id]
        if not any(each.ranks for each in others):
            return []
        state = others, self._cluster.capacity(), Shares.of(self._store)
        return await asyncio.to_thread(
            lambda: [each.shown for each in displaced_by(job, *state, time.time())]
        )

    def _note_change(self, job_id: str) -> None:
        self._has_changed = True
