"""Prefetches a host's rows from the data cache, one window of batches at a time.

A window starts as one batch, and doubles whenever a batch is late. The more pieces are requested together,
the more of them lie close enough to share a request.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import NamedTuple

from meshwright.data.cached_rows import CachedRows, RequestedRows
from meshwright.data.rate_limit import RateLimiter
from meshwright.data.reader import Reader
from meshwright.data.rows import Batch

BATCHES_AHEAD = 4
"""How many batches are requested ahead, or two windows if that is more."""

_STARTING_BATCHES = 12
"""The first batches are taken at once to fill the prefetch queues, so their lateness is ignored."""
_WINDOW_TOKENS = 2**24
_WINDOW_PIECES = 2**17


class _Window(NamedTuple):
    batches: range
    rows: RequestedRows


class ReadAhead:
    """`numbers_of` gives this host's row numbers in each of `count` batches. One other thread calls it."""

    def __init__(
        self, rows: CachedRows, limiter: RateLimiter, numbers_of: Callable[[int], list[int]], count: int
    ) -> None:
        self._rows, self._numbers_of, self._count = rows, numbers_of, count
        self._reader = Reader(limiter)
        self._orders: queue.Queue[range | None] = queue.Queue()
        self._windows: queue.Queue[_Window | BaseException] = queue.Queue()
        self._window: _Window | None = None
        self._error: BaseException | None = None
        self._taken = self._ordered = 0
        self._window_batches, self._was_late = 1, False
        threading.Thread(target=self._request_windows, name="data-read-ahead", daemon=True).start()

    def take(self) -> list[Batch]:
        """The next batch's rows. A failed request raises at the first batch that needs it, and ever after."""
        if self._error:
            raise self._error
        try:
            with self._reader.waiting():
                return self._take()
        except BaseException as error:
            self._error = error
            raise

    def close(self) -> None:
        """Returns at once. A `take` in another thread then raises `CancelledError`."""
        self._reader.close()
        self._orders.put(None)
        self._windows.put(CancelledError())

    def _take(self) -> list[Batch]:
        number, self._taken = self._taken, self._taken + 1
        self._order_windows(number)
        if self._window is None or number not in self._window.batches:
            if isinstance(window := self._windows.get(), BaseException):
                raise window
            self._window = window
        batches, rows = self._window
        size = len(rows) // len(batches)
        first = batches.index(number) * size
        if number >= _STARTING_BATCHES and not rows.are_ready(first, first + size):
            self._was_late = True
        return [rows.take(place) for place in range(first, first + size)]

    def _order_windows(self, number: int) -> None:
        while self._ordered < min(number + 1 + max(BATCHES_AHEAD, self._window_batches), self._count):
            if self._was_late and self._window:
                self._window_batches = min(2 * self._window_batches, self._most_batches(self._window))
                self._was_late = False
            end = min(self._ordered + self._window_batches, self._count)
            self._orders.put(range(self._ordered, end))
            self._ordered = end

    def _most_batches(self, like: _Window) -> int:
        """The most batches that a window may have, if its rows are like those of `like`."""
        tokens, pieces = len(like.rows) * like.rows.length, max(like.rows.starts[-1], 1)
        most = max(int(len(like.batches) * min(_WINDOW_TOKENS / tokens, _WINDOW_PIECES / pieces)), 1)
        # A window's first batch waits for the index of all its rows, where that is not in memory.
        return most if self._rows.holds_index else min(most, BATCHES_AHEAD)

    def _request_windows(self) -> None:
        try:
            while batches := self._orders.get():
                numbers = [row for batch in batches for row in self._numbers_of(batch)]
                self._windows.put(_Window(batches, self._rows.request(numbers, self._reader)))
        except BaseException as error:
            self._windows.put(error)
