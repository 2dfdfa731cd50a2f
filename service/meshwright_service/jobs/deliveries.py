"""What trackers and webhooks may read and change. They act for the service, within the owner's grants."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Set
from typing import TypeVar

from meshwright.events import Notice
from meshwright.spec.tracking import Outlet
from meshwright_service.jobs.destinations import Destination, destination_of
from meshwright_service.jobs.errors import UnknownJob
from meshwright_service.store import Delivery, Job, Snapshot, Store, StoreFull, Transition, Update

_Result = TypeVar("_Result")
_PATIENCE_SECONDS = 20
_CHECK_SECONDS = 0.05


class Deliveries:
    def __init__(self, store: Store, hosts: Set[str]) -> None:
        """`hosts` are those to which they may send."""
        self._store, self._hosts, self._reading = store, hosts, asyncio.Lock()

    def listen(self, listener: Callable[[str], None]) -> None:
        self._store.listen(listener)

    def open(self, job_id: str | None = None) -> list[Delivery]:
        return self._store.deliveries.open(job_id)

    def job(self, job_id: str) -> Job:
        """With its credentials, so send only what `Job.shown` has."""
        if (job := self._store.job(job_id)) is None:
            raise UnknownJob(job_id)
        return job

    def has_ended(self, job_id: str) -> bool:
        if (state := self._store.state(job_id)) is None:
            raise UnknownJob(job_id)
        return state.ended

    def next_transition(self, job_id: str, after: int) -> Transition | None:
        return self._store.deliveries.next_transition(job_id, after)

    async def read(self, work: Callable[[Snapshot], _Result]) -> _Result:
        async with self._reading:  # So that a page never waits behind the trackers of all jobs.
            return await self._store.reports.read(work)

    def destination(self, job: Job, key: str, outlet: Outlet) -> Destination:
        """Raises if the host or the secret has been withdrawn since the job was submitted."""
        return destination_of(key, outlet, self._store.users.even_if_removed(job.owner), self._hosts)

    def tell(self, job_id: str, text: str) -> None:
        """Adds a notice to the job's events."""
        update = Update(self.job(job_id), time.time())
        update.add(Notice(text))
        with contextlib.suppress(StoreFull):
            self._store.save(update)

    def keep(self, delivery: Delivery, is_open: bool = True) -> None:
        """On a full disk the delivery goes on unrecorded. At worst, the next service repeats a post."""
        with contextlib.suppress(StoreFull):
            self._store.deliveries.put(delivery, is_open)


async def wait_for_deliveries(store: Store, job_id: str) -> None:
    """Gives an ended job's trackers and webhook time to finish, except those that are known to fail."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not store.trouble and any(not each.trouble for each in store.deliveries.open(job_id)):
                await asyncio.sleep(_CHECK_SECONDS)
