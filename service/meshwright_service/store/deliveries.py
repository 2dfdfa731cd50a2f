"""How far each job's trackers and webhook have come."""

import json
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshwright.spec.tracking import sections_of
from meshwright_service.store import listing, rows
from meshwright_service.store.history import StateChange, Update
from meshwright_service.store.records import State

_STATES = "events INDEXED BY events_by_kind WHERE job = ? AND kind = 'state'"
_NEWEST = "ORDER BY cursor DESC LIMIT 1"
_BEGINNING = StateChange(State.PREPARING)
"""What a submission and a resume add to a job's history."""
_NUMBER = "(SELECT number FROM jobs WHERE id = :job)"


@dataclass(frozen=True)
class Delivery:
    job: str
    key: str
    """The section of the job file that asks for it: `tracking.wandb`, `tracking.mlflow` or `notify`."""
    cursor: int
    """The place in the job's history from which on it is owed. A webhook moves it with each post."""
    trouble: str
    """Why the last try failed, if it did."""
    progress: dict[str, Any]
    """What a tracker keeps of its run."""


@dataclass(frozen=True)
class Transition:
    """A job's move into another state."""

    cursor: int
    time: float
    attempt: int
    change: StateChange
    step: int
    """The last one that had been logged by then, or 0."""
    loss: float | None


def open_deliveries(database: sqlite3.Connection, job: int, cursor: int, update: Update) -> None:
    """Opens a job's deliveries in the transaction that submits or resumes it, which begins at `cursor`."""
    if any(entry.event == _BEGINNING for entry in update.entries):
        database.executemany(
            "INSERT INTO deliveries (job, key, cursor) VALUES (?, ?, ?) "
            "ON CONFLICT DO UPDATE SET cursor = excluded.cursor, is_open = 1 WHERE NOT is_open",
            [(job, key, cursor) for key in sections_of(update.job.requested)],
        )


class DeliveryTable:
    def __init__(self, database: sqlite3.Connection, change: Callable[..., object]) -> None:
        """`change` is the store's way to run a transaction."""
        self._database, self._change = database, change

    def open(self, job_id: str | None = None) -> list[Delivery]:
        """Those of one job, or of all, that may have more to deliver."""
        query = (
            "SELECT id, key, deliveries.cursor, trouble, progress FROM deliveries CROSS JOIN jobs "
            f"ON number = job WHERE is_open {f'AND job = {_NUMBER}' if job_id else ''}"
        )
        found = self._database.execute(query, {"job": job_id})
        return [
            Delivery(id, key, cursor, trouble, json.loads(text)) for id, key, cursor, trouble, text in found
        ]

    def put(self, delivery: Delivery, is_open: bool = True) -> None:
        statement = (
            "UPDATE deliveries SET cursor = :cursor, trouble = :trouble, progress = :progress, "
            f"is_open = :is_open WHERE job = {_NUMBER} AND key = :key"
        )
        values = vars(delivery) | {"progress": json.dumps(delivery.progress), "is_open": is_open}
        self._change(lambda: self._database.execute(statement, values))

    def next_transition(self, job_id: str, after: int) -> Transition | None:
        """It passes over the changes that only give a state another reason."""
        job, query = listing.number_of(self._database, job_id), self._database.execute
        last = query(f"SELECT body FROM {_STATES} AND cursor <= ? {_NEWEST}", (job, after)).fetchone()
        later = f"SELECT * FROM {_STATES} AND cursor > ? AND json_extract(body, '$.state') IS NOT ?"
        state = last and json.loads(last["body"])["state"]
        if not (row := query(f"{later} ORDER BY cursor LIMIT 1", (job, after, state)).fetchone()):
            return None
        logged = f"SELECT step, loss FROM metrics WHERE job = ? AND cursor < ? {_NEWEST}"
        step, loss = query(logged, (job, row["cursor"])).fetchone() or (0, None)
        change = rows.event_of(row)
        assert isinstance(change, StateChange)
        return Transition(row["cursor"], row["time"], row["attempt"], change, step, loss)


def last_resume(database: sqlite3.Connection, job: int) -> int:
    """The cursor at which the job was last resumed, or else submitted."""
    query = f"SELECT cursor FROM {_STATES} AND body = ? {_NEWEST}"
    row = database.execute(query, (job, rows.event_columns(_BEGINNING)["body"])).fetchone()
    return row[0] if row else 0
