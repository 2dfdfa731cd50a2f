"""Buffers a gang's events from its `GangLink` until the scheduler has stored them, and tracks their lag."""

import math
import threading
import time
from collections.abc import Callable

from meshwright.events import Exited, Failed, Progress, Step, decode
from meshwright.events.progress import Stage
from meshwright_service.cluster.interface import Record, Sighting
from meshwright_service.cluster.spool import BATCH, BATCH_BYTES, Spooled
from meshwright_service.store import Gang

# A record costs the scheduler about as much as this many bytes of its text do.
_RECORD_BYTES = 512
_PASS_BYTES = 2**18
"""The bytes that one pass of the scheduler takes, shared among the gangs that have a backlog."""
_LEAST_BYTES = 2**14
_MOST_UNSTORED_BYTES = 2**21
_DEAF_SECONDS = 1.0
"""If the link's loop has not run for this long, it was held up and cannot have heard from any agent."""
STUCK_SECONDS = 60.0
"""If the link's loop has not run for this long while the scheduler's has, it is stuck in a call to Ray."""


class News:
    """The link's thread writes to this buffer, and the scheduler's thread reads it through `sighting`."""

    def __init__(
        self, gang: Gang, announce: Callable[[], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._announce, self._clock = announce, clock
        self._lock = threading.Lock()
        self._records: list[tuple[Record, int]] = []
        """The records that are not stored yet, each with its cost in bytes."""
        self._unstored_bytes = 0
        self._pids: dict[int, int] = {}
        self._offsets = [math.inf for _ in gang.ranks]
        """The offset from each agent's clock to this one, estimated from the record that arrived quickest."""
        self._behind_seconds = [0.0 for _ in gang.ranks]
        """The age of the last record that each agent gave, if it has more."""
        self._listened_at = self._woke_at = self._seen_at = clock()
        self._stuck_seconds = 0.0
        self._deaf_seconds = [0.0 for _ in gang.ranks]
        self.lost: dict[int, str] = {}
        self.exited: set[int] = set()
        """The ranks whose last event has come."""
        self.gone = self.has_backlog = False
        self.is_under_way = False
        """Whether its workers are past their start-up."""
        self.fetched = [rank.cursor for rank in gang.ranks]

    @property
    def is_full(self) -> bool:
        return self._unstored_bytes >= _MOST_UNSTORED_BYTES

    @property
    def is_stuck(self) -> bool:
        return self._stuck_seconds > STUCK_SECONDS

    def sighting(self, gang: Gang, backlogs: int = 1) -> Sighting:
        """The oldest records. The loss of a rank is told only after all that it had reported."""
        with self._lock:
            self._records = [x for x in self._records if x[0].number >= gang.ranks[x[0].rank].cursor]
            self._unstored_bytes = sum(cost for _, cost in self._records)
            room, records = max(_PASS_BYTES // max(backlogs, 1), _LEAST_BYTES), []
            for record, cost in self._records:
                if room <= 0:
                    break
                records.append(record)
                room -= cost
            self.has_backlog = len(records) < len(self._records)
            now, untold = self._clock(), (record for record, _ in self._records[len(records) :])
            # A long gap between two passes is a pause of the whole service, and not of this link.
            self._stuck_seconds += min(now - self._seen_at, 2 * _DEAF_SECONDS)
            self._seen_at = now
            self.gone |= self.is_stuck
            lag = max(
                now - min((record.time + self._offsets[record.rank] for record in untold), default=now),
                *(seconds + self.deaf_seconds(rank) for rank, seconds in enumerate(self._behind_seconds)),
            )
            if self.has_backlog:
                return Sighting(tuple(records), dict(self._pids), lag=lag)
            return Sighting(tuple(records), dict(self._pids), dict(self.lost), self.gone, lag)

    def note_listening(self) -> None:
        """The link's loop calls this several times a second. A longer gap counts toward `deaf_seconds`."""
        with self._lock:
            now = self._clock()
            if (gap := now - self._listened_at) > _DEAF_SECONDS or self.is_full:
                self._deaf_seconds, self._woke_at = [seconds + gap for seconds in self._deaf_seconds], now
            self._listened_at = now
            if not self.gone:
                self._stuck_seconds = 0.0

    def deaf_seconds(self, rank: int) -> float:
        """For how long the service has not been listening, since that rank's agent last answered."""
        if self.gone or rank in self.lost:
            return 0.0
        gap = self._clock() - self._listened_at
        return self._deaf_seconds[rank] + (gap if gap > _DEAF_SECONDS else 0.0)

    def started(self, rank: int, pid: int | None) -> None:
        if pid is not None:
            with self._lock:
                self._pids[rank] = pid
            self._announce()

    def receive(self, rank: int, spooled: list[Spooled], asked_at: float) -> None:
        self.note_listening()
        records = [
            (Record(rank, number, moment, event, after_kill), _RECORD_BYTES + len(line))
            for number, moment, line, after_kill in spooled
            if (event := decode(line)) is not None
        ]
        for record, _ in records:
            is_past = isinstance(record.event, Progress) and record.event.stage in (
                Stage.STEPPING,
                Stage.SCRIPT,
            )
            self.is_under_way |= is_past or isinstance(record.event, Step)
            if isinstance(record.event, Exited):
                self.exited.add(rank)
        with self._lock:
            self._records += records
            self._unstored_bytes += sum(cost for _, cost in records)
            if asked_at >= self._woke_at:
                self._deaf_seconds[rank] = 0.0
            self._behind_seconds[rank] = 0.0
            if spooled:
                number, moment, _, _ = spooled[-1]
                self.fetched[rank] = number + 1
                self._offsets[rank] = min(self._offsets[rank], self._clock() - moment)
                if len(spooled) >= BATCH or sum(len(line) for _, _, line, _ in spooled) >= BATCH_BYTES:
                    self._behind_seconds[rank] = self._clock() - moment - self._offsets[rank]
        if spooled:
            self._announce()

    def fail(self, rank: int, failure: Failed) -> None:
        """Reports a failure for a rank that never had an agent, and ends the gang, which has no workers."""
        number, now = self.fetched[rank], time.time()
        with self._lock:
            self._records.append((Record(rank, number, now, failure), 0))
            self._records.append((Record(rank, number + 1, now, Exited(1)), 0))
        self.end()

    def lose(self, rank: int, why: str) -> None:
        with self._lock:
            is_news = rank not in self.lost
            self.lost.setdefault(rank, why)
        if is_news:
            self._announce()

    def end(self) -> None:
        self.gone = True
        self._announce()
