"""Gives each open delivery a task of its own, so that none waits for another."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from meshwright_service.jobs import Deliveries
from meshwright_service.store import Delivery
from meshwright_service.tracking.courier import Courier
from meshwright_service.tracking.processes import Senders
from meshwright_service.tracking.runs import Tracker
from meshwright_service.tracking.webhooks import Webhook

_LOG = logging.getLogger(__name__)
_RETRY_SECONDS = 5.0


class Dispatcher:
    def __init__(self, deliveries: Deliveries, home: Path) -> None:
        """W&B's offline files go below `home`."""
        self._deliveries, self._home, self._senders = deliveries, home, Senders()
        self._couriers: dict[str, dict[str, Courier]] = {}
        """By job, and then by key."""
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def owed(self) -> list[tuple[str, str]]:
        """The key of each delivery that is not done, with its trouble if it has any. Any thread may ask."""
        jobs = list(self._couriers.values())
        return [(key, courier.trouble) for couriers in jobs for key, courier in list(couriers.items())]

    async def run(self) -> None:
        """Until it is cancelled. What is unsent then stays in the store for the next service."""
        due, changed = asyncio.Event(), {delivery.job for delivery in self._deliveries.open()}

        def hear(job_id: str) -> None:
            for courier in self._couriers.get(job_id, {}).values():
                courier.has_news.set()
            changed.add(job_id)
            due.set()

        self._deliveries.listen(hear)
        try:
            while True:
                due.clear()
                while changed:
                    await self._look_at(changed.pop(), hear)
                await due.wait()
        finally:
            for task in self._tasks:
                task.cancel()
            # The senders end first, so that the runs of live jobs are not closed on the way out.
            await self._senders.close()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _look_at(self, job_id: str, again: Callable[[str], None]) -> None:
        try:
            for delivery in self._deliveries.open(job_id):
                self._start(delivery)
        except Exception:
            _LOG.exception("The trackers and the webhook of job %s will be looked at again.", job_id)
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, again, job_id)
        await asyncio.sleep(0)  # A service may start with thousands of jobs, and has calls to answer.

    def _start(self, delivery: Delivery) -> None:
        couriers = self._couriers.setdefault(delivery.job, {})
        if delivery.key in couriers:
            return
        if delivery.key == "notify":
            couriers[delivery.key] = Webhook(delivery, self._deliveries, self._senders)
        else:
            couriers[delivery.key] = Tracker(delivery, self._deliveries, self._senders, self._home)
        self._tasks.add(task := asyncio.create_task(self._deliver(delivery.job, delivery.key)))
        task.add_done_callback(self._tasks.discard)

    async def _deliver(self, job_id: str, key: str) -> None:
        try:
            await self._couriers[job_id][key].run()
        finally:
            del self._couriers[job_id][key]
            if not self._couriers[job_id]:
                del self._couriers[job_id]
