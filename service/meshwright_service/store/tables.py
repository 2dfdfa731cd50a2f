"""Every change, and the quick reads. One thread uses a store, and each method is one transaction."""

import contextlib
import functools
import itertools
import json
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from meshwright.events import (
    Failed,
    Notice,
    Output,
    Saved,
    Started,
    Step,
)
from meshwright.hardware.links import MeasuredLink
from meshwright_service.store import attempts, entries, ledger, listing, rows, summaries, sweeps, volume
from meshwright_service.store.database import StoreFull, insert, is_full, open_database
from meshwright_service.store.deliveries import DeliveryTable, open_deliveries
from meshwright_service.store.history import Entry, Mark, Update
from meshwright_service.store.listing import METRICS
from meshwright_service.store.records import Job, State, StoredCheckpoint
from meshwright_service.store.reports import Reports
from meshwright_service.store.reserve import Reserve
from meshwright_service.store.users import Action, UserTable, record

_Result = TypeVar("_Result")
_OF_JOB = "job = (SELECT number FROM jobs WHERE id = ?)"
_LIVE = ", ".join(f"'{state}'" for state in State if not state.ended)
_LOG = logging.getLogger(__name__)
_QUIET_SECONDS = 3.0
_ROWS_AT_ONCE = 2_000
_BYTES_AT_ONCE = 2**20
_ROW_BYTES = {
    "metrics": "task_metrics",
    "logs": "text",
    "events": "body",
    "samples": "body",
    "scored": "body",
}


class Store:
    """Its changes raise `StoreFull` while the disk is full, but for those that end or delete a job."""

    def __init__(self, path: Path) -> None:
        self._path, self._reserve = path, Reserve(path)
        self._database = open_database(path)
        self.reports = Reports(path)
        self._listeners: list[Callable[[str], None]] = []
        # The scheduler reads these on every pass, and in a long queue few have changed.
        self._live: dict[str, Job] = {}
        self.id: str = self._query("SELECT id FROM identity").fetchone()[0]
        """Tells this store's workers from those of other services on the same cluster."""
        self._full_at = 0.0
        self.trouble = ""
        """What users should know while changes cannot be stored."""
        self.users = UserTable(self._database, self._change)
        self.deliveries = DeliveryTable(self._database, self._change)
        self._remove("archives WHERE id NOT IN (SELECT id FROM jobs UNION SELECT id FROM sweeps)")
        self.tend()

    def close(self) -> None:
        self.reports.close()
        self._database.close()

    def listen(self, listener: Callable[[str], None]) -> None:
        """Calls `listener` with a job's id after each commit that touches the job."""
        self._listeners.append(listener)

    def tend(self) -> None:
        """Notices that the disk has room again."""
        # Under a quota the disk seems to have room all along, so a while must pass with no failure too.
        if self._reserve.refill() and time.monotonic() - self._full_at > _QUIET_SECONDS:
            self._note_room()

    def add_code(self, id: str, code: bytes) -> Iterator[None]:
        """Before its job or sweep is made. It yields after each part, so that other work can run."""
        for part, start in enumerate(range(0, len(code), _BYTES_AT_ONCE)):
            row = {"id": id, "part": part, "bytes": code[start : start + _BYTES_AT_ONCE]}
            self._change(functools.partial(insert, self._database, "archives", **row))
            yield

    def create(
        self,
        update: Update,
        request_id: str | None = None,
        digest: str | None = None,
        action: Action | None = None,
    ) -> None:
        self._change(lambda: self._create(update, request_id, digest), action=action)
        self._announce(update.job.id)

    def create_sweep(
        self, sweep: sweeps.Sweep, runs: Sequence[Update], request_id: str | None, digest: str, action: Action
    ) -> None:
        def write() -> None:
            sweeps.add(self._database, sweep, request_id, digest)
            for update in runs:
                self._create(update)

        self._change(write, action=action)
        self._announce(*(update.job.id for update in runs))

    def save(self, *updates: Update, is_vital: bool = False, action: Action | None = None) -> None:
        """A change that `is_vital` is stored even on a full disk, at worst without its printed lines."""

        def write() -> None:
            for update in updates:
                is_tight = is_vital and self.trouble and self._reserve.is_low
                self._write(entries.without_output(update) if is_tight else update)

        self._change(write, is_vital, action)
        self._announce(*(update.job.id for update in updates))

    def hide_some_steps(self, update: Update) -> bool:
        """If saving `update` would hide very many steps, hides the last of them instead, and returns True."""
        events = (entry.event for entry in update.entries)
        kept = [event.step - isinstance(event, Step) for event in events if isinstance(event, Started | Step)]
        if not kept:
            return False
        job = listing.number_of(self._database, update.job.id)
        later = f"SELECT step FROM {METRICS} WHERE job = ? AND hidden = 0 AND step > ? ORDER BY step DESC"
        row = self._query(f"{later} LIMIT 1 OFFSET ?", job, min(kept), _ROWS_AT_ONCE).fetchone()
        if row:
            self._change(lambda: entries.hide(self._database, job, past=row["step"]), is_vital=True)
            self._live.pop(update.job.id, None)
            self._announce(update.job.id)
        return row is not None

    def delete(self, job_id: str, action: Action | None = None) -> Iterator[None]:
        """It yields after each part, since a long history at once would take seconds."""
        for table, column in _ROW_BYTES.items():
            sizes = f"SELECT cursor, length({column}) FROM {table} WHERE {_OF_JOB} ORDER BY cursor LIMIT ?"
            while last := _last_within(self._query(sizes, job_id, _ROWS_AT_ONCE), _BYTES_AT_ONCE):
                self._remove(f"{table} WHERE {_OF_JOB} AND cursor <= ?", job_id, last)
                yield
        blocks = f"SELECT job, level, last_step FROM summaries WHERE {_OF_JOB} LIMIT {_ROWS_AT_ONCE // 10}"
        while self._remove(f"summaries WHERE (job, level, last_step) IN ({blocks})", job_id):
            yield
        self._remove("jobs WHERE id = ?", job_id, action=action)
        self._announce(job_id)
        yield from self.delete_code(job_id)

    def delete_sweep(self, sweep_id: str, action: Action) -> Iterator[None]:
        """After its runs have been deleted."""
        self._remove("sweeps WHERE id = ?", sweep_id, action=action)
        yield from self.delete_code(sweep_id)

    def delete_code(self, id: str) -> Iterator[None]:
        while self._remove("archives WHERE rowid = (SELECT max(rowid) FROM archives WHERE id = ?)", id):
            yield
        self._checkpoint("PASSIVE" if self.trouble else "TRUNCATE")  # Only this makes the files shrink.

    def release_directory(self, path: str) -> None:
        """Once the checkpoints in it are deleted."""
        self._remove("directories WHERE path = ?", path)

    def keep_links(self, links: Iterable[MeasuredLink], action: Action | None = None) -> None:
        """Each takes the place of the rate of its kind, unless that was measured later."""
        statement = (
            "INSERT INTO links VALUES (:kind, :body) ON CONFLICT (kind) DO UPDATE SET body = :body "
            "WHERE json_extract(body, '$.measured_at') <= json_extract(:body, '$.measured_at')"
        )
        columns = list(map(rows.link_columns, links))
        self._change(lambda: self._database.executemany(statement, columns), action=action)

    def forget_links(self, check: str | None, action: Action | None = None) -> int:
        """Those of one check, or with None all. Returns how many there were."""
        condition = "? IS NULL OR json_extract(body, '$.check') = ?"
        return self._remove(f"links WHERE {condition}", check, check, action=action)

    def links(self) -> tuple[MeasuredLink, ...]:
        return tuple(map(rows.link_of, self._query("SELECT body FROM links ORDER BY kind")))

    def job(self, job_id: str) -> Job | None:
        return next(iter(self._jobs("id = ?", job_id)), None)

    def state(self, job_id: str) -> State | None:
        row = self._query("SELECT state FROM jobs WHERE id = ?", job_id).fetchone()
        return row and State(row[0])

    def live_jobs(self) -> list[Job]:
        """Those that have not ended, oldest first."""
        found = self._query(f"SELECT id FROM jobs WHERE state IN ({_LIVE}) ORDER BY queued_at, number")
        jobs = (self._live.get(id) or self._live_job(id) for (id,) in found.fetchall())
        self._live = {job.id: job for job in jobs if job}
        return list(self._live.values())

    def faults(self, since: float) -> dict[str, int]:
        """How often each node was the first cause of a fault."""
        return dict(self._query("SELECT node, count(*) FROM faults WHERE time > ? GROUP BY node", since))

    def jobs_in(self, directory: str) -> dict[str, State]:
        found = self._query("SELECT id, state FROM jobs WHERE directory = ?", directory)
        return {id: State(state) for id, state in found}

    def count_jobs_of(self, owner: str) -> int:
        return self._query("SELECT count(*) FROM jobs WHERE owner = ?", owner).fetchone()[0]

    def directories_around(self, path: str) -> list[tuple[str, str]]:
        """Each checkpoint directory that is `path`, holds it or lies in it, with its owner."""
        parts = path.rstrip("/").split("/")
        above = json.dumps(["/".join(parts[:count]) for count in range(1, len(parts) + 1)])
        # The character after the slash is "0".
        query = (
            "SELECT {0}, owner FROM {1} WHERE {0} != '' AND ({0} IN (SELECT value FROM json_each(:above)) "
            "OR ({0} >= :path || '/' AND {0} < :path || '0'))"
        )
        both = f"{query.format('path', 'directories')} UNION {query.format('directory', 'jobs')}"
        return list(map(tuple, self._database.execute(both, {"above": above, "path": path.rstrip("/")})))

    def recent_use(self) -> dict[tuple[str, bool], ledger.RecentUse]:
        return ledger.recent_use(self._database)

    def sweep(self, sweep_id: str) -> sweeps.Sweep | None:
        return sweeps.find(self._database, sweep_id)

    def request(self, request_id: str) -> tuple[str, str] | None:
        """The id of the job or sweep that a request made, and the request's digest."""
        query = "SELECT id, request_digest FROM {} WHERE request_id = ?"
        both = f"{query.format('jobs')} UNION ALL {query.format('sweeps')}"
        row = self._query(both, request_id, request_id).fetchone()
        return row and tuple(row)

    def code(self, job_id: str) -> bytes:
        """The archive that a job was sent with. Empty if there was none. Any thread may call this."""
        with contextlib.closing(sqlite3.connect(self._path)) as database:
            ids = "(:id, (SELECT sweep FROM jobs WHERE id = :id))"  # A sweep's runs share one.
            query = f"SELECT bytes FROM archives WHERE id IN {ids} ORDER BY part"
            parts = database.execute(query, {"id": job_id})
            return b"".join(part for (part,) in parts)

    def result(self, job_id: str) -> str | None:
        """The JSON of what a script last returned."""
        row = self._query(f"SELECT json FROM results WHERE {_OF_JOB}", job_id).fetchone()
        return row and row[0]

    def history(self, job_id: str, cursor: int, limit: int, output: bool = False) -> list[Entry]:
        """All but log lines and hidden steps, from after `cursor`. `output` adds what rank 0 printed."""
        number = listing.number_of(self._database, job_id)
        return entries.history(self._database, number, cursor, limit, output)

    def metrics(self, job_id: str, after_step: int, limit: int) -> list[Step]:
        return listing.steps(self._database, listing.number_of(self._database, job_id), after_step, limit)

    def logs(self, job_id: str, cursor: int, limit: int) -> list[Entry]:
        return entries.logs(self._database, listing.number_of(self._database, job_id), cursor, limit)

    def checkpoints(self, job_id: str) -> list[StoredCheckpoint]:
        return listing.checkpoints(self._database, listing.number_of(self._database, job_id))

    def _change(
        self, write: Callable[[], _Result], is_vital: bool = False, action: Action | None = None
    ) -> _Result:
        """One transaction. Another change than a vital one must not take the room that was made for those."""
        while is_vital or not self.trouble or self._reserve.refill():
            try:
                with self._database:
                    result = write()
                    record(self._database, action)
            except sqlite3.OperationalError as error:
                if not is_full(error):
                    raise
            else:
                if not is_vital:
                    self._note_room()
                return result
            if not self.trouble:
                _LOG.error(StoreFull(self._path))
            self.trouble, self._full_at = str(StoreFull(self._path)), time.monotonic()
            if not (is_vital and self._reserve.release()):
                break
            self._checkpoint("RESTART")  # The log is then written from its start, in room that it has.
        raise StoreFull(self._path)

    def _note_room(self) -> None:
        if self.trouble:
            _LOG.warning("The store's disk has room again.")
        self.trouble = ""

    def _remove(self, what: str, *values: object, action: Action | None = None) -> int:
        return self._change(lambda: self._query(f"DELETE FROM {what}", *values).rowcount, True, action)

    def _checkpoint(self, mode: str) -> None:
        """It is not worth waiting for a report that is being read, and may wait for room."""
        (patience,) = self._query("PRAGMA busy_timeout").fetchone()
        self._query("PRAGMA busy_timeout = 0")
        with contextlib.suppress(sqlite3.OperationalError):
            self._query(f"PRAGMA wal_checkpoint({mode})").fetchall()
        self._query(f"PRAGMA busy_timeout = {patience}")

    def _live_job(self, job_id: str) -> Job | None:
        """One whose row cannot be read is failed, so that the others go on."""
        try:
            return self._jobs("id = ?", job_id)[0]
        except ValueError:
            _LOG.exception("Job %s cannot be read from the store.", job_id)
        reason = "The service could not read what it had stored of this job's attempt. Resume it to go on."
        failing = (
            "UPDATE jobs SET state = 'failed', reason_code = 'service_error', reason = ?, "
            "gang = NULL, plan = NULL, resume = NULL, recovery = '{}' WHERE id = ?"
        )

        def write() -> None:
            self._query(failing, reason, job_id)
            self._query("UPDATE holdings SET ended = ? WHERE job = ? AND ended IS NULL", time.time(), job_id)

        self._change(write, is_vital=True)
        self._announce(job_id)
        return None

    def _create(self, update: Update, request_id: str | None = None, digest: str | None = None) -> None:
        insert(
            self._database,
            "jobs",
            request_id=request_id,
            request_digest=digest,
            **rows.job_columns(update.job),
        )
        self._write(update)

    def _write(self, update: Update) -> None:
        self._live.pop(update.job.id, None)
        number, cursor = self._query("SELECT number, cursor FROM jobs WHERE id = ?", update.job.id).fetchone()
        counted = cursor
        for entry in (line for whole in update.entries for line in entries.by_line(whole)):
            entries.append(self._database, number, cursor := cursor + 1, entry)
            attempts.note_entry(self._database, number, update.job, entry)
        attempts.note_workers(self._database, number, update)
        ledger.note(self._database, number, update)
        open_deliveries(self._database, number, counted, update)
        if update.job.directory and any(isinstance(entry.event, Saved) for entry in update.entries):
            claim = "INSERT OR IGNORE INTO directories VALUES (?, ?)"
            self._query(claim, update.job.directory, update.job.owner)
        if any(isinstance(entry.event, Step) for entry in update.entries):
            summaries.extend(self._database, number)
        if any(isinstance(entry.event, Output | Notice | Failed | Mark) for entry in update.entries):
            volume.trim_log(self._database, number, counted)
        if notices := sum(isinstance(entry.event, Notice) for entry in update.entries):
            volume.trim_notices(self._database, number, notices)
        for node in update.blamed:
            insert(self._database, "faults", time=update.now, node=node)
        columns = {**rows.job_columns(update.job), "cursor": cursor}
        assignments = ", ".join(f"{name} = ?" for name in columns)
        self._query(f"UPDATE jobs SET {assignments} WHERE number = ?", *columns.values(), number)

    def _jobs(self, condition: str, *values: object) -> list[Job]:
        return listing.whole_jobs(self._database, condition, *values)

    def _query(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._database.execute(statement, values)

    def _announce(self, *job_ids: str) -> None:
        for listener, job_id in itertools.product(self._listeners, job_ids):
            listener(job_id)


def _last_within(sizes: Iterable[tuple[int, int]], most: int) -> int | None:
    """The cursor of the row at which the rows' sizes reach `most`, or else of the last one."""
    last = None
    for cursor, size in sizes:
        last, most = cursor, most - size
        if most <= 0:
            break
    return last
