"""Every change, and the quick reads. One thread uses a store, and each method is one transaction."""

import dataclasses
import heapq
import itertools
import json
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

from meshwright.events import Failed, Notice, Output, Result, Saved, Started, Step
from meshwright_service.store import attempts, listing, rows, summaries, volume
from meshwright_service.store.database import open_database
from meshwright_service.store.history import Entry, Update
from meshwright_service.store.listing import EVALUATIONS, METRICS
from meshwright_service.store.records import Job, State, StoredCheckpoint
from meshwright_service.store.reports import Reports

_OF_JOB = "job = (SELECT number FROM jobs WHERE id = ?)"
_LIVE = ", ".join(f"'{state}'" for state in State if not state.ended)
_FIRST_OUTPUT = "logs INDEXED BY first_output WHERE printed AND rank <= 0"
_STEPS_AT_ONCE = 5_000


class Store:
    def __init__(self, path: Path) -> None:
        self._database = open_database(path)
        self.reports = Reports(path)
        self._listeners: list[Callable[[str], None]] = []
        # The scheduler reads these on every pass, and in a long queue few have changed.
        self._live: dict[str, Job] = {}
        self.id: str = self._query("SELECT id FROM identity").fetchone()[0]
        """Tells this store's workers from those of other services on the same cluster."""

    def close(self) -> None:
        self.reports.close()
        self._database.close()

    def listen(self, listener: Callable[[str], None]) -> None:
        """Calls `listener` with a job's id after each commit that touches the job."""
        self._listeners.append(listener)

    def create(
        self, update: Update, request_id: str | None = None, digest: str | None = None, code: bytes = b""
    ) -> None:
        with self._database:
            self._insert("jobs", request_id=request_id, request_digest=digest, **rows.job_columns(update.job))
            if code:
                self._query("INSERT INTO code SELECT number, ? FROM jobs WHERE id = ?", code, update.job.id)
            self._write(update)
        self._announce(update.job.id)

    def save(self, update: Update) -> None:
        with self._database:
            self._write(update)
        self._announce(update.job.id)

    def delete_some_steps(self, job_id: str) -> bool:
        """For a job that is being deleted, whose steps at once would take seconds. True if more remain."""
        query = f"SELECT cursor FROM metrics WHERE {_OF_JOB} ORDER BY cursor LIMIT 1 OFFSET ?"
        if row := self._query(query, job_id, _STEPS_AT_ONCE).fetchone():
            with self._database:
                self._query(f"DELETE FROM metrics WHERE {_OF_JOB} AND cursor < ?", job_id, row[0])
                blocks = f"SELECT job, level, last_step FROM summaries WHERE {_OF_JOB} LIMIT ?"
                self._query(
                    f"DELETE FROM summaries WHERE (job, level, last_step) IN ({blocks})",
                    job_id,
                    _STEPS_AT_ONCE // 10,
                )
        return row is not None

    def delete(self, job_id: str) -> None:
        with self._database:
            self._query("DELETE FROM jobs WHERE id = ?", job_id)
        # Only this makes the files shrink at once. It is not worth waiting for a report that is being read.
        (patience,) = self._query("PRAGMA busy_timeout").fetchone()
        self._database.executescript(
            f"PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE); PRAGMA busy_timeout = {patience};"
        )
        self._announce(job_id)

    def job(self, job_id: str) -> Job | None:
        return next(iter(self._jobs("id = ?", job_id)), None)

    def state(self, job_id: str) -> State | None:
        row = self._query("SELECT state FROM jobs WHERE id = ?", job_id).fetchone()
        return row and State(row[0])

    def live_jobs(self) -> list[Job]:
        """Those that have not ended, oldest first."""
        found = self._query(f"SELECT id FROM jobs WHERE state IN ({_LIVE}) ORDER BY queued_at, number")
        self._live = {id: self._live.get(id) or self._jobs("id = ?", id)[0] for (id,) in found.fetchall()}
        return list(self._live.values())

    def faults(self, since: float) -> dict[str, int]:
        """How often each node was the first cause of a fault."""
        return dict(self._query("SELECT node, count(*) FROM faults WHERE time > ? GROUP BY node", since))

    def jobs_in(self, directory: str) -> list[Job]:
        return self._jobs("directory = ?", directory)

    def page(self, before: int | None, limit: int) -> tuple[list[Job], int | None]:
        return listing.page(self._database, before, limit)

    def request(self, request_id: str) -> tuple[str, str] | None:
        """The id of the job that a request made, and the digest of its spec."""
        row = self._query("SELECT id, request_digest FROM jobs WHERE request_id = ?", request_id).fetchone()
        return row and tuple(row)

    def code(self, job_id: str) -> bytes:
        """The archive that a job was sent with. Empty if there was none."""
        row = self._query(f"SELECT archive FROM code WHERE {_OF_JOB}", job_id).fetchone()
        return row[0] if row else b""

    def result(self, job_id: str) -> str | None:
        """The JSON of what a script last returned."""
        row = self._query(f"SELECT json FROM results WHERE {_OF_JOB}", job_id).fetchone()
        return row and row[0]

    def history(self, job_id: str, cursor: int, limit: int, output: bool = False) -> list[Entry]:
        """All but log lines and hidden steps, from after `cursor`. `output` adds what rank 0 printed."""
        after = f"{_OF_JOB} AND cursor > ? ORDER BY cursor LIMIT ?"
        events = self._query(f"SELECT * FROM events WHERE {after}", job_id, cursor, limit)
        steps = self._query(f"SELECT * FROM metrics WHERE NOT hidden AND {after}", job_id, cursor, limit)
        sources = [
            (rows.entry_of(row, rows.event_of(row)) for row in events),
            (rows.entry_of(row, rows.step_of(row)) for row in steps),
        ]
        if output:
            lines = self._query(f"SELECT * FROM {_FIRST_OUTPUT} AND {after}", job_id, cursor, limit)
            sources.append(rows.entry_of(row, Output(row["text"])) for row in lines)
        return list(itertools.islice(heapq.merge(*sources, key=lambda entry: entry.cursor), limit))

    def metrics(self, job_id: str, after_step: int, limit: int) -> list[Step]:
        return listing.steps(self._database, listing.number_of(self._database, job_id), after_step, limit)

    def logs(self, job_id: str, cursor: int, limit: int) -> list[Entry]:
        query = f"SELECT * FROM logs WHERE {_OF_JOB} AND cursor > ? ORDER BY cursor LIMIT ?"
        found = self._query(query, job_id, cursor, limit)
        return [rows.entry_of(row, Output(row["text"]), row["rank"]) for row in found]

    def checkpoints(self, job_id: str) -> list[StoredCheckpoint]:
        return listing.checkpoints(self._database, listing.number_of(self._database, job_id))

    def _write(self, update: Update) -> None:
        self._live.pop(update.job.id, None)
        number, cursor = self._query("SELECT number, cursor FROM jobs WHERE id = ?", update.job.id).fetchone()
        counted = cursor
        for entry in (line for whole in update.entries for line in _by_line(whole)):
            self._append(number, cursor := cursor + 1, entry)
            attempts.note_entry(self._database, number, update.job, entry)
        attempts.note_workers(self._database, number, update)
        if any(isinstance(entry.event, Step) for entry in update.entries):
            summaries.extend(self._database, number)
        if any(isinstance(entry.event, Output | Notice | Failed) for entry in update.entries):
            volume.trim_log(self._database, number, counted)
        if notices := sum(isinstance(entry.event, Notice) for entry in update.entries):
            volume.trim_notices(self._database, number, notices)
        for node in update.blamed:
            self._insert("faults", time=update.now, node=node)
        columns = {**rows.job_columns(update.job), "cursor": cursor}
        assignments = ", ".join(f"{name} = ?" for name in columns)
        self._query(f"UPDATE jobs SET {assignments} WHERE number = ?", *columns.values(), number)

    def _append(self, job: int, cursor: int, entry: Entry) -> None:
        place = {"job": job, "cursor": cursor, "time": entry.time, "attempt": entry.attempt}
        match event := entry.event:
            case Step():
                self._hide(job, past=event.step - 1)
                self._insert("metrics", **place, **rows.step_columns(event))
            case Started():
                self._hide(job, past=event.step)
                self._query("DELETE FROM checkpoints WHERE job = ? AND step > ?", job, event.step)
            case Saved():
                self._query(
                    "DELETE FROM checkpoints WHERE job = ? "
                    "AND (step = ? OR step NOT IN (SELECT value FROM json_each(?)))",
                    *(job, event.step, json.dumps(event.kept)),
                )
                self._insert("checkpoints", job=job, step=event.step, path=event.path, bytes=event.bytes)
            case Output() | Notice():
                self._insert(
                    "logs", **place, rank=entry.rank, text=event.text, printed=isinstance(event, Output)
                )
            case Failed():
                self._insert("logs", **place, rank=entry.rank, text=event.message, printed=False)
            case Result():
                self._query("INSERT OR REPLACE INTO results VALUES (?, ?)", job, json.dumps(event.value))
        if not isinstance(event, Step | Output | Failed | Result):
            self._insert("events", **place, **rows.event_columns(event))

    def _hide(self, job: int, past: int) -> None:
        hiding = f"UPDATE {METRICS} SET hidden = 1 WHERE job = ? AND hidden = 0 AND step > ?"
        if self._query(hiding, job, past).rowcount:
            summaries.forget(self._database, job, past)

    def _jobs(self, condition: str, *values: object) -> list[Job]:
        return [self._job(row) for row in self._query(f"SELECT * FROM jobs WHERE {condition}", *values)]

    def _job(self, row: sqlite3.Row) -> Job:
        newest = "job = ? AND hidden = 0 ORDER BY step DESC LIMIT 1"
        logged = self._query(f"SELECT step, loss, task_metrics FROM {METRICS} WHERE {newest}", row["number"])
        evaluated = self._query(
            f"SELECT eval_loss, task_metrics FROM {EVALUATIONS} WHERE evaluated = 1 AND {newest}",
            row["number"],
        )
        return rows.job_of(row, logged.fetchone(), evaluated.fetchone())

    def _insert(self, table: str, **columns: Any) -> None:
        marks = ", ".join("?" * len(columns))
        self._query(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", *columns.values())

    def _query(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._database.execute(statement, values)

    def _announce(self, job_id: str) -> None:
        for listener in self._listeners:
            listener(job_id)


def _by_line(entry: Entry) -> list[Entry]:
    """Cuts long lines. Each of a failure's traceback is a line of the log, with a cursor of its own."""
    if isinstance(event := entry.event, Output | Notice):
        return [dataclasses.replace(entry, event=type(event)(volume.clip(event.text)))]
    if not isinstance(failure := entry.event, Failed):
        return [entry]
    lines = (*failure.traceback.splitlines(), failure.message)
    return [dataclasses.replace(entry, event=Failed(failure.code, volume.clip(line))) for line in lines]
