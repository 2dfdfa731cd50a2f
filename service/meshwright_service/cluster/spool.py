"""A worker's events, numbered and kept until the service has stored them."""

import collections
import threading
import time

from meshwright.events import Event, ExpertLoads, Output, Progress, Sampled, Scored, encode
from meshwright.events.texts import LINE_OVERHEAD_BYTES, MOST_LOG_BYTES, encodable, map_texts
from meshwright_service.store import evaluations, scored

BATCH = 1_000
BATCH_BYTES = 2**19

Spooled = tuple[int, float, str, bool]
"""Number, time, encoded event, and whether it came after a kill. Plain types outlive an upgrade."""


class Spool:
    """A bounded buffer. It keeps only as much unread output as the store would, a heartbeat replaces
    an unread heartbeat just before it, and the experts' loads replace any unread ones. Of sampled answers it
    keeps the first and the newest, and of scored ones the newest. So a worker cannot fill its host's memory.
    No other event is lost."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._count = 0
        self._given: collections.deque[Spooled] = collections.deque()
        """The events that were read. Unread ones wait in two queues, so that old output can be dropped."""
        self._events: collections.deque[Spooled] = collections.deque()
        self._lines: collections.deque[tuple[Spooled, int]] = collections.deque()
        self._line_bytes = self._dropped = 0
        self._last_dropped: Spooled | None = None
        self._last_beat: int | None = None
        self._last_loads: Spooled | None = None
        self._samples: list[Spooled] = []
        self._scored: list[Spooled] = []

    def add(self, event: Event, after_kill: bool = False) -> None:
        event = _as_unicode(event)
        event = evaluations.shortened(event) if isinstance(event, Sampled) else event
        event = scored.shortened(event) if isinstance(event, Scored) else event
        line = encode(event)
        with self._changed:
            if isinstance(event, Progress):
                if self._events and self._events[-1][0] == self._last_beat == self._count - 1:
                    self._count = self._events.pop()[0]
                self._last_beat = self._count
            spooled, self._count = (self._count, time.time(), line, after_kill), self._count + 1
            if isinstance(event, ExpertLoads):
                self._drop_unread(self._last_loads)
                self._last_loads = spooled
            if isinstance(event, Sampled):
                self._samples.append(spooled)
                if len(self._samples) > evaluations.MOST_SAMPLED:
                    self._drop_unread(self._samples.pop(1))
            if isinstance(event, Scored):
                self._scored.append(spooled)
                if len(self._scored) > scored.MOST_STEPS:
                    self._drop_unread(self._scored.pop(0))
            if isinstance(event, Output):
                self._add_line(spooled, len(event.text.encode()) + LINE_OVERHEAD_BYTES)
            else:
                self._events.append(spooled)
            self._changed.notify_all()

    def read(self, start: int, stored: int, patience: float) -> list[Spooled]:
        """Forgets the events before `stored`, and waits up to `patience` seconds for some from `start` on.

        The numbers rise, and pass over those of dropped events.
        """
        with self._changed:
            while self._given and self._given[0][0] < stored:
                self._given.popleft()
            self._changed.wait_for(lambda: self._count > start, patience)
            batch = [spooled for spooled in self._given if spooled[0] >= start]
            size = sum(len(line) for _, _, line, _ in batch)
            while len(batch) < BATCH and size < BATCH_BYTES and (spooled := self._take()):
                self._given.append(spooled)
                if spooled[0] >= start:
                    batch.append(spooled)
                    size += len(spooled[2])
            return batch

    def _drop_unread(self, spooled: Spooled | None) -> None:
        # From the end, since the queue is long while the service is away.
        for back, each in enumerate(reversed(self._events), 1):
            if each is spooled:
                del self._events[-back]
                return

    def _add_line(self, spooled: Spooled, size: int) -> None:
        self._lines.append((spooled, size))
        self._line_bytes += size
        while self._line_bytes > MOST_LOG_BYTES:
            self._last_dropped, self._dropped = self._take_line(), self._dropped + 1

    def _take(self) -> Spooled | None:
        """Takes the oldest unread event. Dropped lines of output are replaced by one line that says so."""
        line = self._last_dropped or (self._lines[0][0] if self._lines else None)
        if self._events and (line is None or self._events[0][0] < line[0]):
            return self._events.popleft()
        if self._last_dropped is None:
            return self._take_line() if self._lines else None
        number, moment, _, after_kill = self._last_dropped
        note = Output(f"[{self._dropped:,} lines were dropped here]")
        self._last_dropped, self._dropped = None, 0
        return number, moment, encode(note), after_kill

    def _take_line(self) -> Spooled:
        spooled, size = self._lines.popleft()
        self._line_bytes -= size
        return spooled


def _as_unicode(event: Event) -> Event:
    """A file's name need not be UTF-8, but all text in the store and the API must be."""
    return map_texts(encodable, event)
