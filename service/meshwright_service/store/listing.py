"""The lists that both the store and its reports give."""

import dataclasses
import json
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.events import Step
from meshwright_service.store import evaluations, rows
from meshwright_service.store.history import Entry
from meshwright_service.store.records import Job, State, StoredCheckpoint

# Without statistics SQLite prefers the primary key to these indexes, and reads all of a job's rows.
METRICS = "metrics INDEXED BY metrics_by_step"
EVALUATIONS = "metrics INDEXED BY evaluations_by_step"
_STEPS_AFTER = f"SELECT * FROM {METRICS} WHERE job = ? AND hidden = 0 AND step > ? ORDER BY step LIMIT ?"
_BEST = evaluations.BEST.format(job="jobs.number", since="jobs.held_out_since")
_BEST_LOSS = f"(SELECT eval_loss FROM {_BEST})"
_FIRST_AND_BEST = f"""
    (SELECT body FROM {evaluations.INITIAL.format(job="jobs.number")}) AS initial,
    {_BEST_LOSS} AS best_eval_loss, (SELECT step FROM {_BEST}) AS best_step
"""
_HAS_WORD = "instr(folded(id || ' ' || json_extract(outline, '$[0].name')), ?)"
_HAS_TAG = "? IN (SELECT value FROM json_each(outline, '$[0].tags'))"
_HAS_REWARDS = "json_extract(outline, '$[0].objective.kind') = 'grpo'"
SORTS = {
    "newest": "",
    "best_eval_loss": f"{_BEST_LOSS} NULLS LAST,",
    "owner": "owner,",
    "tags": "json_extract(outline, '$[0].tags') COLLATE NOCASE NULLS LAST,",
    "name": "json_extract(outline, '$[0].name') COLLATE NOCASE,",
}
"""The orders of a list. In each, equal jobs go from the newest down."""


@dataclass(frozen=True)
class Selection:
    """Which jobs a list has, and in which order. A field that is empty selects all."""

    text: str = ""
    """Each of its words must be in the job's name or id."""
    states: tuple[State, ...] = ()
    owner: str = ""
    tags: tuple[str, ...] = ()
    """The job must have every one."""
    sweep: str = ""
    loss_below: float | None = None
    """A bound on the best evaluation loss."""
    sort: str = "newest"


def whole_jobs(database: sqlite3.Connection, condition: str, *values: object) -> list[Job]:
    newest = "job = ? AND hidden = 0 ORDER BY step DESC LIMIT 1"
    logged = f"SELECT step, loss, step_seconds, task_metrics FROM {METRICS} WHERE {newest}"
    evaluated = f"SELECT eval_loss, task_metrics FROM {EVALUATIONS} WHERE evaluated = 1 AND {newest}"
    return [
        rows.job_of(
            row, *(database.execute(query, (row["number"],)).fetchone() for query in (logged, evaluated))
        )
        for row in database.execute(f"SELECT *, {_FIRST_AND_BEST} FROM jobs WHERE {condition}", values)
    ]


def page(
    database: sqlite3.Connection, selection: Selection, position: int | None, limit: int
) -> tuple[list[Job], int | None]:
    """Some of the selected jobs in their order, and the `position` of the next page if there is one.

    They have only what a list shows: no plan, a few keys of the spec, and metrics only for a reward.
    """
    conditions, values = _conditions(selection)
    if selection.states:
        conditions.append(f"+state IN ({', '.join('?' * len(selection.states))})")
    # New jobs must not shift the pages of the usual order, so its position is a job's number.
    is_by_age = selection.sort == "newest"
    before, offset = (position, 0) if is_by_age else (None, position or 0)
    order = f"ORDER BY {SORTS[selection.sort]} number DESC"
    newest = "job = jobs.number AND hidden = 0 ORDER BY step DESC LIMIT 1"
    query = f"""
        SELECT {rows.LISTED_COLUMNS}, {_FIRST_AND_BEST},
            (SELECT ifnull(loss, 'nan') FROM {METRICS} WHERE {newest}) AS loss,
            iif({_HAS_REWARDS}, (SELECT task_metrics FROM {METRICS} WHERE {newest}), NULL) AS task_metrics,
            (SELECT ifnull(eval_loss, 'nan') FROM {EVALUATIONS} WHERE evaluated = 1 AND {newest}) AS eval_loss
        FROM jobs WHERE number IN (
            SELECT number FROM jobs WHERE {" AND ".join([*conditions, "number < ?"])} {order} LIMIT ? OFFSET ?
        ) {order}
    """
    arguments = (*values, *selection.states, before or 2**63 - 1, limit + 1, offset)
    found, following = database.execute(query, arguments).fetchall(), None
    if len(found) > limit:
        following = found[limit - 1]["number"] if is_by_age else offset + limit
    return [rows.listed_job_of(row) for row in found[:limit]], following


def counts(database: sqlite3.Connection, selection: Selection) -> dict[State, int]:
    """How many jobs `page` would find in each state, whichever states are selected."""
    conditions, values = _conditions(selection)
    where = f"WHERE {' AND '.join(conditions)}" if conditions else ""
    found = dict(database.execute(f"SELECT state, count(*) FROM jobs {where} GROUP BY state", values))
    return {state: found.get(state, 0) for state in State}


def _conditions(selection: Selection) -> tuple[list[str], list[object]]:
    pairs: list[tuple[str, object]] = [(_HAS_WORD, word) for word in selection.text.casefold().split()]
    pairs += [(_HAS_TAG, tag) for tag in selection.tags]
    if selection.owner:
        pairs.append(("owner = ?", selection.owner))
    if selection.sweep:
        pairs.append(("sweep = ?", selection.sweep))
    if selection.loss_below is not None:
        pairs.append((f"{_BEST_LOSS} < ?", selection.loss_below))
    return [condition for condition, _ in pairs], [value for _, value in pairs]


def number_of(database: sqlite3.Connection, job_id: str) -> int:
    """0, which has no rows, for a job that is not there."""
    row = database.execute("SELECT number FROM jobs WHERE id = ?", (job_id,)).fetchone()
    return row[0] if row else 0


def steps(database: sqlite3.Connection, job: int, after: int, limit: int) -> list[Step]:
    return [rows.step_of(row) for row in database.execute(_STEPS_AFTER, (job, after, limit))]


def timed_steps(database: sqlite3.Connection, job: int, after: int, limit: int) -> list[Entry]:
    """The same, each with its time."""
    found = database.execute(_STEPS_AFTER, (job, after, limit))
    return [rows.entry_of(row, rows.step_of(row)) for row in found]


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
