"""Limits a host's rate of requests to a bucket, so that the whole job stays within the bucket's limits."""

import threading
import time
from collections.abc import Callable

from meshwright.events import Notice, Report

READS_PER_SECOND = 2500
"""For all hosts together. A new bucket takes about 5,000 in GCS, and a prefix takes 5,500 in S3."""

_DOUBLING_SECONDS = 1200.0
"""Both stores add capacity under load, but over minutes, so the rate must rise slowly."""
_WORTH_A_NOTICE_SECONDS = 60.0


class RateLimiter:
    """Spaces one host's requests evenly, at its share of the job's rate, without coordinating with others.

    The rate rises only while it holds up a batch, so it never gets far above what the job needs.
    """

    def __init__(
        self,
        reads_per_second: int | None = None,
        hosts: int = 1,
        report: Report = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.hosts = hosts
        self._first_rate, self._report, self._clock = reads_per_second or READS_PER_SECOND, report, clock
        self._lock = threading.Lock()
        self._next_turn = -float("inf")
        self._seconds_held_up = 0.0

    def reserve(self, is_waited_for: bool) -> float:
        """Reserves the next request, and returns the seconds to wait before sending it."""
        with self._lock:
            now, before = self._clock(), self._seconds_held_up
            interval = self.hosts / (self._first_rate * 2 ** (before / _DOUBLING_SECONDS))
            delay = max(self._next_turn - now, 0.0)
            self._next_turn = now + delay + interval
            if is_waited_for:
                self._seconds_held_up += min(delay, interval)
            is_worth_telling = before < _WORTH_A_NOTICE_SECONDS <= self._seconds_held_up
        if is_worth_telling:
            self._report(
                Notice(
                    f"data.cache: steps wait for input, since the job began at {self._first_rate:,} reads a "
                    f"second from the bucket. That doubles in every {_DOUBLING_SECONDS / 60:.0f} minutes of "
                    "waiting. If the bucket takes more already, raise data.reads_per_second."
                )
            )
        return delay
