"""Sweeps. Each run is a job, whose `run` says which sweep it belongs to."""

import json
import sqlite3
from dataclasses import dataclass

from meshwright_service.store import listing
from meshwright_service.store.database import insert
from meshwright_service.store.records import Job


@dataclass(frozen=True)
class Sweep:
    id: str
    name: str
    owner: str
    created_at: float
    keys: tuple[str, ...]
    """The dotted keys that its runs set."""
    size: int
    """How many runs it was made with. Some may have been deleted since."""
    rungs: int
    """How many times its runs are compared and the worse ones stopped. It is 0 without halving."""


def add(database: sqlite3.Connection, sweep: Sweep, request_id: str | None, digest: str | None) -> None:
    columns = vars(sweep) | {"keys": json.dumps(sweep.keys)}
    insert(database, "sweeps", request_id=request_id, request_digest=digest, **columns)


def find(database: sqlite3.Connection, sweep_id: str) -> Sweep | None:
    return next(iter(_where(database, "id = ?", sweep_id)), None)


def _where(database: sqlite3.Connection, condition: str, *values: object) -> list[Sweep]:
    query = f"SELECT id, name, owner, created_at, keys, size, rungs FROM sweeps WHERE {condition}"
    return [
        Sweep(id, name, owner, created_at, tuple(json.loads(keys)), size, rungs)
        for id, name, owner, created_at, keys, size, rungs in database.execute(query, values)
    ]


def page(database: sqlite3.Connection, before: int | None, limit: int) -> tuple[list[Sweep], int | None]:
    """From the newest down, and the `before` of the next page if there is one."""
    found = _where(database, "number < ? ORDER BY number DESC LIMIT ?", before or 2**63 - 1, limit + 1)
    if len(found) <= limit:
        return found, None
    (following,) = database.execute("SELECT number FROM sweeps WHERE id = ?", (found[-2].id,)).fetchone()
    return found[:-1], following


def runs(database: sqlite3.Connection, sweep: Sweep) -> list[Job]:
    """In the order in which they were made, with what a list shows of each."""
    return listing.page(database, listing.Selection(sweep=sweep.id), None, sweep.size)[0][::-1]
