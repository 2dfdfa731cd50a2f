"""The tables that a job's entries go into, and reading them back in order."""

import dataclasses
import heapq
import itertools
import json
import sqlite3

from meshwright.events import (
    Evaluated,
    ExpertLoads,
    Failed,
    Notice,
    Output,
    Result,
    Sampled,
    Saved,
    Scored,
    Started,
    Step,
)
from meshwright.events.texts import clip
from meshwright_service.store import evaluations, rows, scored, summaries, volume
from meshwright_service.store.database import insert
from meshwright_service.store.history import Entry, Mark, Update
from meshwright_service.store.listing import METRICS

_FIRST_OUTPUT = "logs INDEXED BY first_output WHERE printed AND rank <= 0"
_EXPERT_LOADS = "events INDEXED BY events_by_kind WHERE job = ? AND kind = 'expert_loads'"


def append(database: sqlite3.Connection, job: int, cursor: int, entry: Entry) -> None:
    place = {"job": job, "cursor": cursor, "time": entry.time, "attempt": entry.attempt}
    match event := entry.event:
        case Step():
            if hide(database, job, past=event.step - 1) and event.step > 1:
                evaluations.roll_back(database, job, event.step - 1, entry.attempt)
            insert(database, "metrics", **place, **rows.step_columns(event))
        case Evaluated():
            evaluations.keep_initial(database, job, cursor, entry)
        case Sampled():
            evaluations.keep_sampled(database, job, cursor, entry)
        case Scored():
            scored.keep(database, job, cursor, entry)
        case ExpertLoads():
            database.execute(f"DELETE FROM {_EXPERT_LOADS}", (job,))
        case Started():
            hide(database, job, past=event.step)
            evaluations.roll_back(database, job, event.step, entry.attempt)
            database.execute("DELETE FROM checkpoints WHERE job = ? AND step > ?", (job, event.step))
        case Saved():
            database.execute(
                "DELETE FROM checkpoints WHERE job = ? "
                "AND (step = ? OR step NOT IN (SELECT value FROM json_each(?)))",
                (job, event.step, json.dumps(event.kept)),
            )
            saved = {name: getattr(event, name) for name in ("step", "path", "bytes", "best")}
            insert(database, "checkpoints", job=job, **saved)
        case Output() | Notice():
            insert(
                database, "logs", **place, rank=entry.rank, text=event.text, printed=isinstance(event, Output)
            )
        case Failed():
            insert(database, "logs", **place, rank=entry.rank, text=event.message, printed=False)
        case Mark():
            insert(database, "logs", **place, rank=volume.EVERY_RANK, text=event.text, printed=False)
        case Result():
            database.execute("INSERT OR REPLACE INTO results VALUES (?, ?)", (job, json.dumps(event.value)))
    if not isinstance(event, Step | Evaluated | Sampled | Scored | Output | Failed | Result | Mark):
        insert(database, "events", **place, **rows.event_columns(event))


def hide(database: sqlite3.Connection, job: int, past: int) -> bool:
    """Returns whether there was a step to hide."""
    hiding = f"UPDATE {METRICS} SET hidden = 1 WHERE job = ? AND hidden = 0 AND step > ?"
    if count := database.execute(hiding, (job, past)).rowcount:
        summaries.forget(database, job, past)
        scored.forget(database, job, past)
        database.execute(f"DELETE FROM {_EXPERT_LOADS} AND json_extract(body, '$.step') > ?", (job, past))
    return count > 0


def history(database: sqlite3.Connection, job: int, cursor: int, limit: int, output: bool) -> list[Entry]:
    after = "job = ? AND cursor > ? ORDER BY cursor LIMIT ?"
    events = database.execute(f"SELECT * FROM events WHERE {after}", (job, cursor, limit))
    steps = database.execute(f"SELECT * FROM metrics WHERE NOT hidden AND {after}", (job, cursor, limit))
    samples = database.execute(f"SELECT * FROM samples WHERE {after}", (job, cursor, limit))
    scores = database.execute(f"SELECT * FROM scored WHERE {after}", (job, cursor, limit))
    sources = [
        (rows.entry_of(row, rows.scored_of(row)) for row in scores),
        (rows.entry_of(row, rows.sampled_of(row)) for row in samples),
        (rows.entry_of(row, rows.event_of(row)) for row in events),
        (rows.entry_of(row, rows.step_of(row)) for row in steps),
    ]
    if output:
        lines = database.execute(f"SELECT * FROM {_FIRST_OUTPUT} AND {after}", (job, cursor, limit))
        sources.append(rows.entry_of(row, Output(row["text"])) for row in lines)
    return list(itertools.islice(heapq.merge(*sources, key=lambda entry: entry.cursor), limit))


def logs(database: sqlite3.Connection, job: int, cursor: int, limit: int) -> list[Entry]:
    query = "SELECT * FROM logs WHERE job = ? AND cursor > ? ORDER BY cursor LIMIT ?"
    found = database.execute(query, (job, cursor, limit))
    return [rows.entry_of(row, _line_of(row), row["rank"]) for row in found]


def _line_of(row: sqlite3.Row) -> Mark | Output:
    is_mark = row["rank"] == volume.EVERY_RANK and not row["printed"]
    return Mark(row["text"]) if is_mark else Output(row["text"])


def without_output(update: Update) -> Update:
    entries = [entry for entry in update.entries if not isinstance(entry.event, Output)]
    if dropped := len(update.entries) - len(entries):
        note = Notice(f"[{dropped:,} lines were dropped here: the store's disk is full]")
        entries.insert(0, Entry(note, update.now, update.job.attempt))
    return dataclasses.replace(update, entries=entries)


def by_line(entry: Entry) -> list[Entry]:
    """Cuts long lines. Each of a failure's traceback is a line of the log, with a cursor of its own."""
    if isinstance(event := entry.event, Output | Notice):
        return [dataclasses.replace(entry, event=type(event)(clip(event.text)))]
    if not isinstance(failure := entry.event, Failed):
        return [entry]
    lines = (*failure.traceback.splitlines(), failure.message)
    return [dataclasses.replace(entry, event=Failed(failure.code, clip(line))) for line in lines]
