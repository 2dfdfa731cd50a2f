"""The chips that each attempt held. The rows outlast their job, so deleting it changes no one's share."""

import json
import math
import sqlite3
from dataclasses import dataclass

from meshwright.events import Started
from meshwright_service.store.history import Update
from meshwright_service.store.records import State

HALF_LIFE_SECONDS = 3 * 86_400
"""After this long, an hour on a chip counts half as much against its user."""

_MEAN_LIFE = HALF_LIFE_SECONDS / math.log(2)


@dataclass(frozen=True)
class RecentUse:
    """Chip-seconds, of which older ones count less."""

    chip_seconds: float = 0.0
    as_of: float = 0.0

    @staticmethod
    def of(chips: int, seconds: float) -> float:
        """What it counts for to have held so many chips for the last `seconds`."""
        return chips * _MEAN_LIFE * (1 - _decay(seconds))

    def at(self, now: float) -> float:
        return self.chip_seconds * _decay(now - self.as_of)

    def plus(self, chips: int, began: float, ended: float) -> "RecentUse":
        as_of, held = max(self.as_of, ended), self.of(chips, ended - began)
        return RecentUse(self.at(as_of) + held * _decay(as_of - ended), as_of)


@dataclass(frozen=True)
class Holding:
    """One attempt's time on its chips."""

    job: str
    owner: str
    tags: tuple[str, ...]
    accelerator: str
    chips: int
    began: float
    ended: float | None
    kept_seconds: float | None
    """In steps that no later attempt had to repeat. None for a script, which has no steps."""


def note(database: sqlite3.Connection, number: int, update: Update) -> None:
    """Opens a row when a job gets hosts, and closes it when the job has none."""
    job, place = update.job, {"job": update.job.id, "attempt": update.job.attempt}
    for entry in update.entries:
        if isinstance(entry.event, Started):  # The steps past this one are done again.
            lowering = "UPDATE holdings SET kept_step = :step WHERE job = :job AND kept_step > :step"
            database.execute(lowering, place | {"step": entry.event.step})
    # A job can leave its hosts and get others in one update.
    condition = "job = :job AND ended IS NULL AND (attempt < :attempt OR NOT :holds)"
    query = f"SELECT * FROM holdings WHERE {condition}"
    for row in database.execute(query, place | {"holds": bool(job.ranks)}).fetchall():
        _close(database, number, row, update)
    if job.gang and job.ranks:
        resources = job.spec["resources"]
        database.execute(
            "INSERT OR IGNORE INTO holdings (job, attempt, owner, tags, accelerator, chips, began, has_steps)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (
                *(job.id, job.attempt, job.owner, json.dumps(job.tags), resources["accelerator"]),
                *(job.chips, job.gang.launched_at, not job.is_script),
            ),
        )


def _close(database: sqlite3.Connection, number: int, row: sqlite3.Row, update: Update) -> None:
    job, ended = update.job, max(update.released_at or update.now, row["began"])
    kept_step = job.step if job.state is State.SUCCEEDED else job.recovery.saved_step
    database.execute(
        """
        UPDATE holdings SET ended = :ended, kept_step = :kept_step, (first_step, step_seconds) = (
            SELECT first_step, seconds / max(last_step - first_step, 1) FROM attempts
            WHERE job = :number AND attempt = :attempt
        ) WHERE job = :job AND attempt = :attempt
        """,
        {"ended": ended, "kept_step": kept_step, "number": number, "job": job.id, "attempt": row["attempt"]},
    )
    key = (row["owner"], row["accelerator"] == "cpu")
    query = "SELECT chip_seconds, as_of FROM recent_use WHERE owner = ? AND on_cpu = ?"
    use = RecentUse(*database.execute(query, key).fetchone() or ()).plus(row["chips"], row["began"], ended)
    database.execute("REPLACE INTO recent_use VALUES (?, ?, ?, ?)", (*key, use.chip_seconds, use.as_of))


def recent_use(database: sqlite3.Connection) -> dict[tuple[str, bool], RecentUse]:
    """Of the attempts that have ended, by their owner and by whether they were on `cpu` hosts."""
    found = database.execute("SELECT owner, on_cpu, chip_seconds, as_of FROM recent_use")
    return {(owner, bool(on_cpu)): RecentUse(*use) for owner, on_cpu, *use in found}


def holdings(database: sqlite3.Connection, since: float) -> list[Holding]:
    """Those that go on, or have ended after `since`. Every step of one that goes on counts as kept."""
    query = """
        SELECT job, owner, tags, accelerator, chips, began, ended, CASE
            WHEN NOT has_steps THEN NULL
            WHEN ended IS NULL THEN ifnull((
                SELECT seconds FROM attempts JOIN jobs ON jobs.number = attempts.job
                WHERE jobs.id = holdings.job AND attempts.attempt = holdings.attempt
            ), 0)
            ELSE ifnull(max(kept_step - first_step, 0) * step_seconds, 0)
        END FROM holdings WHERE ended IS NULL OR ended > ?
    """
    return [
        Holding(job, owner, tuple(json.loads(tags)), *rest)
        for job, owner, tags, *rest in database.execute(query, (since,))
    ]


def _decay(seconds: float) -> float:
    return math.exp(-max(seconds, 0) / _MEAN_LIFE)
