"""The lists that both the store and its reports give."""

import dataclasses
import json
import sqlite3
from collections.abc import Collection, Sequence

from meshwright.events import Step
from meshwright_service.store import evaluations, rows
from meshwright_service.store.records import Job, State, StoredCheckpoint

# Without statistics SQLite prefers the primary key to these indexes, and reads all of a job's rows.
METRICS = "metrics INDEXED BY metrics_by_step"
EVALUATIONS = "metrics INDEXED BY evaluations_by_step"
_BEST = evaluations.BEST.format(job="jobs.number", since="jobs.held_out_since")
_FIRST_AND_BEST = f"""
    (SELECT body FROM {evaluations.INITIAL.format(job="jobs.number")}) AS initial,
    (SELECT eval_loss FROM {_BEST}) AS best_eval_loss, (SELECT step FROM {_BEST}) AS best_step
"""
_HAS_WORD = "instr(folded(id || ' ' || json_extract(outline, '$[0].name')), ?)"


def whole_jobs(database: sqlite3.Connection, condition: str, *values: object) -> list[Job]:
    newest = "job = ? AND hidden = 0 ORDER BY step DESC LIMIT 1"
    logged = f"SELECT step, loss, task_metrics FROM {METRICS} WHERE {newest}"
    evaluated = f"SELECT eval_loss, task_metrics FROM {EVALUATIONS} WHERE evaluated = 1 AND {newest}"
    return [
        rows.job_of(
            row, *(database.execute(query, (row["number"],)).fetchone() for query in (logged, evaluated))
        )
        for row in database.execute(f"SELECT *, {_FIRST_AND_BEST} FROM jobs WHERE {condition}", values)
    ]


def page(
    database: sqlite3.Connection,
    before: int | None,
    limit: int,
    text: str = "",
    states: Collection[State] = (),
) -> tuple[list[Job], int | None]:
    """Jobs from the newest down, and the `before` of the next page if there is one.

    They have only what a list shows: no plan, no task's metrics, and a few keys of the spec.
    Each word of `text` must be in the job's name or id.
    """
    words = text.casefold().split()
    conditions = [_HAS_WORD] * len(words)
    if states:
        conditions.append(f"+state IN ({', '.join('?' * len(states))})")
    newest = "job = jobs.number AND hidden = 0 ORDER BY step DESC LIMIT 1"
    query = f"""
        SELECT {rows.LISTED_COLUMNS}, {_FIRST_AND_BEST},
            (SELECT ifnull(loss, 'nan') FROM {METRICS} WHERE {newest}) AS loss,
            (SELECT ifnull(eval_loss, 'nan') FROM {EVALUATIONS} WHERE evaluated = 1 AND {newest}) AS eval_loss
        FROM jobs WHERE {" AND ".join([*conditions, "number < ?"])} ORDER BY number DESC LIMIT ?
    """
    found = database.execute(query, (*words, *states, before or 2**63 - 1, limit + 1)).fetchall()
    following = found[limit - 1]["number"] if len(found) > limit else None
    return [rows.listed_job_of(row) for row in found[:limit]], following


def counts(database: sqlite3.Connection, text: str) -> dict[State, int]:
    """How many jobs `page` finds for `text` in each state."""
    words = text.casefold().split()
    where = f"WHERE {' AND '.join([_HAS_WORD] * len(words))}" if words else ""
    found = dict(database.execute(f"SELECT state, count(*) FROM jobs {where} GROUP BY state", words))
    return {state: found.get(state, 0) for state in State}


def number_of(database: sqlite3.Connection, job_id: str) -> int:
    """0, which has no rows, for a job that is not there."""
    row = database.execute("SELECT number FROM jobs WHERE id = ?", (job_id,)).fetchone()
    return row[0] if row else 0


def steps(database: sqlite3.Connection, job: int, after: int, limit: int) -> list[Step]:
    query = f"SELECT * FROM {METRICS} WHERE job = ? AND hidden = 0 AND step > ? ORDER BY step LIMIT ?"
    return [rows.step_of(row) for row in database.execute(query, (job, after, limit))]


def checkpoints(database: sqlite3.Connection, job: int) -> list[StoredCheckpoint]:
    """Those that the job's workers reported and have not removed, oldest first."""
    query = "SELECT step, path, bytes FROM checkpoints WHERE job = ? ORDER BY step"
    return [StoredCheckpoint(*row) for row in database.execute(query, (job,))]


def rated(
    database: sqlite3.Connection, job: int, found: Sequence[StoredCheckpoint]
) -> list[StoredCheckpoint]:
    """The checkpoints with their evaluation losses, and with the one marked that the workers call best."""
    query = f"SELECT step, eval_loss FROM {EVALUATIONS} WHERE job = ? AND hidden = 0 AND evaluated = 1"
    steps = json.dumps([each.step for each in found])
    losses = dict(database.execute(f"{query} AND step IN (SELECT value FROM json_each(?))", (job, steps)))
    newest = "SELECT best FROM checkpoints WHERE job = ? ORDER BY step DESC LIMIT 1"
    (best,) = database.execute(newest, (job,)).fetchone() or (None,)
    if best is not None and all(each.step != best for each in found):
        # An attempt went back to a checkpoint that was saved before its best one was removed.
        best = min(((loss, step) for step, loss in losses.items() if loss is not None), default=(0, None))[1]
    return [
        dataclasses.replace(each, eval_loss=losses.get(each.step), is_best=each.step == best)
        for each in found
    ]
