"""What trackers and webhooks have in common: trying again, and telling the job's owner of trouble."""

import abc
import asyncio
import contextlib
import dataclasses
import logging
import sqlite3
from typing import Any

from meshwright.launch.redaction import Redactor
from meshwright.spec import InputError
from meshwright_service.jobs import Deliveries, Denied, UnknownJob
from meshwright_service.store import Delivery
from meshwright_service.tracking.processes import SendError, Senders

_LOG = logging.getLogger(__name__)
_LONGEST_TROUBLE = 300
_GATHERING_SECONDS = 1.0
_RETRY_SECONDS = (1, 2, 4, 8, *[15] * 40, *[60] * 60, 300)
"""After each failure in a row. The last one repeats."""


class Courier(abc.ABC):
    """Delivers for one tracker or webhook of one job."""

    def __init__(self, delivery: Delivery, deliveries: Deliveries, senders: Senders) -> None:
        self._delivery, self._deliveries, self._senders = delivery, deliveries, senders
        self._redactor = Redactor({})
        """For the secrets that an error's text must not show."""
        self.has_news = asyncio.Event()

    @property
    def trouble(self) -> str:
        return self._delivery.trouble

    @abc.abstractmethod
    async def _catch_up(self) -> bool:
        """Delivers all that is owed. Returns True if the job has ended and nothing more can be owed."""

    @abc.abstractmethod
    def _let_go(self) -> None:
        """Gives up what it holds of a sender."""

    async def run(self) -> None:
        """Returns once all is delivered, or the job is deleted."""
        failures = 0
        try:
            while True:
                self.has_news.clear()
                try:
                    if await self._catch_up():
                        # With no `await` since the last look at the job, which a resume would open again.
                        self._deliveries.keep(dataclasses.replace(self._delivery, trouble=""), is_open=False)
                        return
                except UnknownJob:
                    return
                except Exception as error:
                    self._let_go()
                    with contextlib.suppress(UnknownJob, sqlite3.Error):
                        self._failed(error)
                    await asyncio.sleep(_RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)])
                    failures += 1
                else:
                    failures = 0
                    await self.has_news.wait()
                    await self._gather()
        finally:
            self._let_go()

    async def _gather(self) -> None:
        """A job that trains has news many times a second. That of its end does not wait."""
        with contextlib.suppress(TimeoutError, UnknownJob):
            async with asyncio.timeout(_GATHERING_SECONDS):
                while not self._deliveries.has_ended(self._delivery.job):
                    self.has_news.clear()
                    await self.has_news.wait()

    def _keep(self, **changes: Any) -> None:
        if (delivery := dataclasses.replace(self._delivery, **changes)) != self._delivery:
            self._deliveries.keep(delivery)
            self._delivery = delivery

    def _tell(self, text: str) -> None:
        self._deliveries.tell(self._delivery.job, text)

    def _succeeded(self) -> None:
        if self._delivery.trouble:
            self._tell(f"{self._delivery.key} works again.")
            self._keep(trouble="")

    def _failed(self, error: Exception) -> None:
        key = self._delivery.key
        if isinstance(error, InputError | Denied):
            trouble = str(error)
        elif isinstance(error, SendError):
            trouble = f"{key}: {one_line(self._redactor.text(str(error)), _LONGEST_TROUBLE).rstrip('.')}."
        else:
            trouble = f"{key}: the service has met an error of its own, which its log shows."
            if trouble != self._delivery.trouble:
                _LOG.error("%s of job %s will be tried again.", key, self._delivery.job, exc_info=error)
        # A server's message may differ each time, by a request's id or the time in it.
        if _letters(trouble) != _letters(self._delivery.trouble):
            self._tell(f"{trouble} What is unsent is kept, and will be tried again.")
            self._keep(trouble=trouble)


def one_line(text: str, most: int) -> str:
    """A server's text, made safe for a terminal."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:most]


def _letters(trouble: str) -> str:
    return "".join(filter(str.isalpha, trouble))[:80]
