"""Tokenizes the parts that the cache lacks, on all cores, and shares the work with any other hosts.

Hosts do not communicate. Each tokenizes its own share, and one that needs every part then does the rest.
"""

import concurrent.futures
import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

from meshwright.data.cache_files import Entry, sweep
from meshwright.data.work_units import Settings, WorkUnit, tokenize
from meshwright.events import Report, Tokenizing
from meshwright.events.progress import mark, position
from meshwright.hub.tokenizer import limit_threads
from meshwright.launch.child import die_with_parent
from meshwright.storage.threads import in_parallel

_WORTH_PROCESSES_BYTES = 2**24
_WORTH_TELLING_BYTES = 2**22
_MOST_PROCESSES = 64
_TICK_SECONDS = 0.25
_LISTING_SECONDS = 5.0


@dataclass(frozen=True)
class Share:
    """This host's rank among those that tokenize. One that `only_helps` does just its own share."""

    rank: int = 0
    hosts: int = 1
    only_helps: bool = False
    report: Report = lambda _: None


def fill_cache(settings: Settings, units: Sequence[WorkUnit], share: Share) -> None:
    units = list({unit.name: unit for unit in units}.values())
    sweep(settings.folder)
    present = set(settings.folder.names())
    whole = in_parallel(lambda unit: unit.name in present and Entry.open(settings.folder / unit.name), units)
    missing = [(index % share.hosts, unit) for index, unit in enumerate(units) if not whole[index]]
    work = [unit for rank, unit in missing if rank == share.rank]
    if not share.only_helps:
        work += [unit for rank, unit in reversed(missing) if rank != share.rank]
    progress = _Progress(settings, units, work, share)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes = min(cores, len(work), _MOST_PROCESSES)
    if processes > 1 and sum(unit.bytes for unit in work) >= _WORTH_PROCESSES_BYTES:
        _in_processes(settings, work, processes, cores // processes, progress)
    else:
        for index, unit in enumerate(work):
            _carry_out(settings, unit, index, progress.read, progress.tell)
    progress.tell(is_last=True)


class _Progress:
    def __init__(
        self, settings: Settings, units: Sequence[WorkUnit], work: Sequence[WorkUnit], share: Share
    ) -> None:
        self._settings, self._work, self._share = settings, work, share
        self._total, self._missing = (sum(unit.bytes for unit in some) for some in (units, work))
        self.read: Any = [0] * len(work)
        """The bytes that have been read of each unit."""
        self._elsewhere: set[str] = set()
        self._told, self._listed_at, self._due = -1, time.monotonic(), 0.0
        self.tell()

    def tell(self, is_last: bool = False) -> None:
        if self._missing < _WORTH_TELLING_BYTES or not (is_last or time.monotonic() >= self._due):
            return
        self._due = time.monotonic() + _TICK_SECONDS
        if self._share.hosts > 1 and time.monotonic() - self._listed_at > _LISTING_SECONDS:
            self._elsewhere, self._listed_at = set(self._settings.folder.names()), time.monotonic()
        pairs = zip(self._work, self.read, strict=False)
        done = self._total - sum(max(u.bytes - n, 0) for u, n in pairs if u.name not in self._elsewhere)
        mark(position()[0], part=done)
        if (percent := 100 * done // self._total) > self._told and not self._share.rank:
            self._told = percent
            self._share.report(Tokenizing(self._settings.key, done, self._total))


def _carry_out(
    settings: Settings, unit: WorkUnit, index: int, read: MutableSequence[int], tick: Callable[[], None]
) -> None:
    def advance(count: int) -> None:
        read[index] = min(read[index] + count, unit.bytes - 1)
        tick()

    if Entry.open(settings.folder / unit.name) is None:
        tokenize(settings, unit, advance)
    read[index] = unit.bytes


def _in_processes(
    settings: Settings, work: Sequence[WorkUnit], processes: int, threads: int, progress: _Progress
) -> None:
    # A worker has threads, and may have devices, so it must not be forked.
    context = multiprocessing.get_context("spawn")
    progress.read, is_over = context.RawArray("q", len(work)), context.RawValue("b")
    arguments = (settings, progress.read, is_over, threads)
    with concurrent.futures.ProcessPoolExecutor(processes, context, _enter, arguments) as pool:
        pending = {pool.submit(_in_child, unit, index) for index, unit in enumerate(work)}
        try:
            while pending:
                done, pending = concurrent.futures.wait(pending, _TICK_SECONDS, "FIRST_EXCEPTION")
                for future in done:
                    future.result()
                progress.tell()
        finally:
            is_over.value = True
            pool.shutdown(cancel_futures=True)


_child: tuple[Settings, Any, Any]


def _enter(settings: Settings, read: Any, is_over: Any, threads: int) -> None:
    global _child
    _child = settings, read, is_over
    die_with_parent()
    limit_threads(threads)
    with contextlib.suppress(OSError):  # Another job may be training on this host.
        os.nice(5)


def _in_child(unit: WorkUnit, index: int) -> None:
    settings, read, is_over = _child

    def tick() -> None:
        if is_over.value:
            raise concurrent.futures.CancelledError

    _carry_out(settings, unit, index, read, tick)
