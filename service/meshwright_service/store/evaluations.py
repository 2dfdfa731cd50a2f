"""What a job keeps of its evaluations beside its steps: the one before training, and the sampled answers."""

import json
import sqlite3

from meshwright.events import Evaluated, Sampled
from meshwright_service.store import rows
from meshwright_service.store.history import Entry

MOST_SAMPLED = 50
"""The evaluations whose answers a job keeps."""
LONGEST_PROMPT = 1_000
LONGEST_ANSWER = 4_000

INITIAL = "events INDEXED BY events_by_kind WHERE kind = 'evaluated' AND job = {job}"
BEST = """metrics INDEXED BY evaluations_by_loss
    WHERE job = {job} AND hidden = 0 AND abs(eval_loss) < 1e308 AND step > {since}
    ORDER BY eval_loss, step LIMIT 1"""
"""The lowest finite evaluation loss that counts, and of equal ones the first."""

_GAP = " [...] "


def without_middle(text: str, longest: int) -> str:
    half = (longest - len(_GAP)) // 2
    return text if len(text) <= longest else f"{text[:half]}{_GAP}{text[-half:]}"


def shortened(sampled: Sampled) -> Sampled:
    """A long prompt loses its middle, since its end is what is answered. A long answer loses its end."""
    prompts = [without_middle(prompt, LONGEST_PROMPT) for prompt in sampled.prompts]
    most = LONGEST_ANSWER - len(_GAP)
    answers = [x if len(x) <= LONGEST_ANSWER else f"{x[:most]}{_GAP.rstrip()}" for x in sampled.answers]
    return Sampled(sampled.step, prompts, answers)


def initial(database: sqlite3.Connection, job: int) -> Evaluated | None:
    row = database.execute(f"SELECT body FROM {INITIAL.format(job='?')}", (job,)).fetchone()
    return row and Evaluated(**json.loads(row[0]))


def best(database: sqlite3.Connection, job: int) -> sqlite3.Row | None:
    since = "(SELECT held_out_since FROM jobs WHERE number = :job)"
    query = f"SELECT step, eval_loss FROM {BEST.format(job=':job', since=since)}"
    return database.execute(query, {"job": job}).fetchone()


def keep_initial(database: sqlite3.Connection, job: int, cursor: int, entry: Entry) -> None:
    """One that is reported again stays where it is in the history, so that no watcher gets it twice."""
    columns, source = rows.event_columns(entry.event), INITIAL.format(job="?")
    if not database.execute(f"SELECT 1 FROM {source} AND body = ?", (job, columns["body"])).fetchone():
        database.execute(f"DELETE FROM {source}", (job,))
        values = (job, cursor, entry.time, entry.attempt, columns["kind"], columns["body"])
        database.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", values)


def keep_sampled(database: sqlite3.Connection, job: int, cursor: int, entry: Entry) -> None:
    sampled = entry.event
    assert isinstance(sampled, Sampled)
    body = json.dumps(vars(shortened(sampled)))
    values = (job, sampled.step, cursor, entry.time, entry.attempt, body)
    database.execute("INSERT OR REPLACE INTO samples VALUES (?, ?, ?, ?, ?, ?)", values)
    if len(steps := sampled_steps(database, job)) > MOST_SAMPLED:
        # The one between the closest neighbours goes, so that those that stay are spread over the run.
        spared = row["step"] if (row := best(database, job)) else None
        inner = zip(steps, steps[1:], steps[2:], strict=False)
        _, step = min((after - before, step) for before, step, after in inner if step != spared)
        database.execute("DELETE FROM samples WHERE job = ? AND step = ?", (job, step))


def roll_back(database: sqlite3.Connection, job: int, past: int, attempt: int) -> None:
    """Forgets what earlier attempts found past a step. At step 0, their starting weights are gone too."""
    database.execute(
        "DELETE FROM samples WHERE job = ? AND step > ? AND attempt < ?", (job, past or -1, attempt)
    )
    if not past:
        database.execute(f"DELETE FROM {INITIAL.format(job='?')} AND attempt < ?", (job, attempt))


def sampled_steps(database: sqlite3.Connection, job: int) -> list[int]:
    return [
        step for (step,) in database.execute("SELECT step FROM samples WHERE job = ? ORDER BY step", (job,))
    ]


def samples(database: sqlite3.Connection, job: int, first: int, limit: int) -> list[Sampled]:
    query = "SELECT body FROM samples WHERE job = ? AND step >= ? ORDER BY step LIMIT ?"
    return list(map(rows.sampled_of, database.execute(query, (job, first, limit))))
