"""Reads a task's rows in several threads, ahead of the batches that need them and in their order."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class ParallelRows:
    """Each of a host's `shares` of a batch is cut into pieces, so that even one batch busies every thread.

    `read` takes a batch's number and some places in it. The pieces wait on the host, and not on a device.
    """

    def __init__(
        self, read: Callable[[int, range], Any], shares: Sequence[range], count: int, threads: int
    ) -> None:
        size = math.ceil(sum(map(len, shares)) / threads)
        self._pieces = {
            share: [share[start : start + size] for start in range(0, len(share), size)] for share in shares
        }
        self._read, self._numbers = read, iter(range(count))
        # Twice as many pieces as threads are under way, so that one slow piece leaves no thread idle.
        self._batches_ahead = math.ceil(2 * threads / sum(map(len, self._pieces.values())))
        self._ordered: collections.deque[dict[range, list[Future[Any]]]] = collections.deque()
        self._threads = ThreadPoolExecutor(threads, "task-rows")

    def take(self) -> dict[range, list[Any]]:
        """The next batch's pieces, by share. An error in `read` is raised at the batch that it belongs to."""
        for number in itertools.islice(self._numbers, 1 + self._batches_ahead - len(self._ordered)):
            self._ordered.append({share: self._order(number, share) for share in self._pieces})
        return {share: [x.result() for x in futures] for share, futures in self._ordered.popleft().items()}

    def close(self) -> None:
        """Drops the pieces that have not begun, and does not wait for the others."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _order(self, number: int, share: range) -> list[Future[Any]]:
        return [self._threads.submit(self._read, number, piece) for piece in self._pieces[share]]
