"""Reads byte ranges of cache files. Bucket reads run in background threads, and retry through an outage."""

import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass

import numpy as np

from meshwright.data.cache_files import read_array
from meshwright.data.ranges import Range, merged
from meshwright.data.rate_limit import RateLimiter
from meshwright.storage import BucketPath, StorageError, reaching

REQUESTS_AT_ONCE = 64

_OUTAGE_SECONDS = 200.0
"""How long a row waits for its bucket, which is within a step's usual deadline."""
_RETRY_SECONDS = 1.0
_GAP_BYTES = 2**16
"""The largest gap that is read to save a request. It is multiplied by the hosts, which share one rate."""

_Results = list[bytes | BaseException | None]


@dataclass(frozen=True)
class Pending:
    """The results of one request, by the index of each range."""

    take: Callable[[int], bytes]
    """Waits for one range, and returns its bytes or raises its error. Each may be taken once."""
    is_ready: Callable[[int], bool]


class Reader:
    """A pool of threads that fetch byte ranges. Requests begin in the order in which they were made."""

    def __init__(self, limiter: RateLimiter) -> None:
        self._limiter = limiter
        self._requests: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._threads = 0
        self._waiting_since = math.inf

    def request(self, ranges: Sequence[Range]) -> Pending:
        """Returns at once. The ranges must all be in buckets, or all in folders, which are read lazily."""
        if not (ranges and isinstance(ranges[0].path, BucketPath)):
            return Pending(lambda index: _read(ranges[index]).tobytes(), lambda _: True)
        requests = merged(ranges, gap=0)
        if len(requests) > REQUESTS_AT_ONCE:  # Fewer take one round trip, so reading gaps would save no time.
            requests = merged(ranges, _GAP_BYTES * self._limiter.hosts)
        results: _Results = [None] * len(ranges)
        with self._changed:
            if self._closed.is_set():
                raise CancelledError
            for whole, members in requests:
                self._requests.put(functools.partial(self._fetch, whole, members, ranges, results))
            for _ in range(min(len(requests), REQUESTS_AT_ONCE - self._threads)):
                # As daemons, they cannot keep a process from ending while its bucket is down.
                threading.Thread(target=self._work, name="data-reader", daemon=True).start()
                self._threads += 1
        return Pending(functools.partial(self._take, results), lambda index: results[index] is not None)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks that a batch is waiting for rows. Only then can an outage make a request fail."""
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = math.inf

    def close(self) -> None:
        """Drops the requests that have not begun, and does not wait for the others."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
            for _ in range(self._threads):
                self._requests.put(None)

    def _take(self, results: _Results, index: int) -> bytes:
        with self._changed:
            while (result := results[index]) is None:
                if self._closed.is_set():
                    raise CancelledError
                self._changed.wait()
        if isinstance(result, BaseException):
            raise result
        results[index] = b""
        return result

    def _work(self) -> None:
        while (fetch := self._requests.get()) and not self._closed.is_set():
            fetch()

    def _fetch(self, whole: Range, members: list[int], ranges: Sequence[Range], results: _Results) -> None:
        try:
            content = self._read_through_outage(whole)
            for index in members:
                _, start, end = ranges[index]
                results[index] = content[start - whole.start : end - whole.start].tobytes()
        except BaseException as error:  # Even a panic in the client must reach whoever waits.
            for index in members:
                results[index] = error
        with self._changed:
            self._changed.notify_all()

    def _read_through_outage(self, span: Range) -> np.ndarray:
        began = time.monotonic()
        while not self._closed.wait(self._limiter.reserve(is_waited_for=self._waiting_since < math.inf)):
            try:
                return _read(span)
            except StorageError:
                if time.monotonic() > max(began, self._waiting_since) + _OUTAGE_SECONDS:
                    raise
                self._closed.wait(_RETRY_SECONDS)
        raise CancelledError


def _read(span: Range) -> np.ndarray:
    with reaching("data.cache"):
        return read_array(span.path, span.start, np.dtype("u1"), 0, span.end - span.start)
