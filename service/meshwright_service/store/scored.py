"""What a job keeps of the answers that its reward functions scored: a few, of its newest logged steps."""

import dataclasses
import json
import sqlite3

from meshwright.events import Scored
from meshwright_service.store import rows
from meshwright_service.store.evaluations import LONGEST_ANSWER, LONGEST_PROMPT, without_middle
from meshwright_service.store.history import Entry

MOST_STEPS = 20
MOST_ANSWERS = 32
"""Of one step."""


def shortened(scored: Scored) -> Scored:
    """A long answer keeps its end too, since that is often what was scored."""
    samples = [
        dataclasses.replace(
            sample,
            prompt=without_middle(sample.prompt, LONGEST_PROMPT),
            answer=without_middle(sample.answer, LONGEST_ANSWER),
        )
        for sample in scored.samples[:MOST_ANSWERS]
    ]
    return Scored(scored.step, samples)


def keep(database: sqlite3.Connection, job: int, cursor: int, entry: Entry) -> None:
    assert isinstance(entry.event, Scored)
    body = json.dumps(dataclasses.asdict(shortened(entry.event)))
    values = (job, entry.event.step, cursor, entry.time, entry.attempt, body)
    database.execute("INSERT OR REPLACE INTO scored VALUES (?, ?, ?, ?, ?, ?)", values)
    for step in steps(database, job)[:-MOST_STEPS]:
        database.execute("DELETE FROM scored WHERE job = ? AND step = ?", (job, step))


def forget(database: sqlite3.Connection, job: int, past: int) -> None:
    database.execute("DELETE FROM scored WHERE job = ? AND step > ?", (job, past))


def steps(database: sqlite3.Connection, job: int) -> list[int]:
    query = "SELECT step FROM scored WHERE job = ? ORDER BY step"
    return [step for (step,) in database.execute(query, (job,))]


def since(database: sqlite3.Connection, job: int, first: int, limit: int) -> list[Scored]:
    query = "SELECT body FROM scored WHERE job = ? AND step >= ? ORDER BY step LIMIT ?"
    return list(map(rows.scored_of, database.execute(query, (job, first, limit))))
