"""Following a job. Each reader takes rows from the store at its own pace, so a slow one holds up no other."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable

from meshwright_service.jobs.errors import UnknownJob
from meshwright_service.store import Entry, Store

_BATCH = 200


class Feed:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._changes = weakref.WeakValueDictionary[str, asyncio.Event]()
        store.listen(self._wake)

    async def entries(
        self, read: Callable[[str, int, int], list[Entry]], job_id: str, cursor: int, follow: bool
    ) -> AsyncIterator[Entry]:
        """What `read` finds after `cursor`. With `follow`, it waits for more until the job has ended."""
        while True:
            changed = self._changes.setdefault(job_id, asyncio.Event())
            if (job := self._store.job(job_id)) is None:
                raise UnknownJob(job_id)
            batch = read(job_id, cursor, _BATCH)
            for entry in batch:
                cursor = entry.cursor
                yield entry
            if len(batch) == _BATCH:
                await asyncio.sleep(0)
            elif follow and not job.state.ended:
                await changed.wait()
            else:
                return

    def _wake(self, job_id: str) -> None:
        if (changed := self._changes.pop(job_id, None)) is not None:
            changed.set()
