"""What each attempt held and did, and how fast each of its ranks was."""

import collections
import dataclasses
import json
import sqlite3
from dataclasses import dataclass

from meshwright.events import Described, Placed, Started, Step
from meshwright_service.store.history import Entry, StateChange, Update
from meshwright_service.store.records import Job, State


@dataclass(frozen=True)
class Save:
    step: int
    cursor: int
    """Its place in the job's history."""


@dataclass(frozen=True)
class Attempt:
    number: int
    hosts: int
    devices: int
    accelerator: str
    mesh: dict[str, int]
    first_step: int | None
    """The step that it went on from. None if it never had a state."""
    last_step: int | None
    seconds: float
    """In the steps between those two."""
    spent: dict[str, float]
    """Rank 0's seconds in each stage."""
    heard_step: int
    """The step that rank 0 had begun at its last heartbeat."""
    last_save: Save | None
    damage: list[str]
    """A sentence for each damaged checkpoint that it skipped."""


@dataclass(frozen=True)
class Pace:
    """One rank's last steps, as `Progress` describes them."""

    attempt: int
    rank: int
    host: str
    process: int | None
    step: int
    step_seconds: float
    host_seconds: float


def note_entry(database: sqlite3.Connection, number: int, job: Job, entry: Entry) -> None:
    place = {"job": number, "attempt": entry.attempt}
    this = "WHERE job = :job AND attempt = :attempt"
    match event := entry.event:
        case StateChange(state=State.STARTING):
            database.execute(
                "INSERT OR IGNORE INTO attempts (job, attempt, hosts, devices, accelerator) "
                "VALUES (:job, :attempt, :hosts, :hosts * :devices_per_host, :accelerator)",
                job.spec["resources"] | place,
            )
        case Started():
            database.execute(
                f"UPDATE attempts SET first_step = :step, last_step = :step, mesh = :mesh {this}",
                place | {"step": event.step, "mesh": json.dumps(job.mesh)},
            )
        case Step():
            database.execute(
                "UPDATE attempts SET seconds = seconds + :each * (:step - last_step), last_step = :step "
                f"{this} AND last_step < :step",
                place | {"step": event.step, "each": event.step_seconds or 0.0},
            )


def note_workers(database: sqlite3.Connection, number: int, update: Update) -> None:
    for (attempt, rank), (host, beat) in update.heartbeats.items():
        pace = Pace(attempt, rank, host, beat.process, beat.step, beat.step_seconds, beat.host_seconds)
        database.execute(
            "INSERT OR REPLACE INTO paces VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (number, *dataclasses.astuple(pace), json.dumps(beat.spent)),
        )
    for table, event in (("placements", update.placed), ("descriptions", update.described)):
        if event:
            body = json.dumps(dataclasses.asdict(event))
            database.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", (number, body))


def attempts_of(database: sqlite3.Connection, job: int) -> list[Attempt]:
    query = """
        SELECT attempts.attempt, hosts, devices, accelerator, mesh, first_step, last_step, seconds,
            spent, step
        FROM attempts
        LEFT JOIN paces ON paces.job = attempts.job AND paces.attempt = attempts.attempt AND rank = 0
        WHERE attempts.job = ? ORDER BY attempts.attempt
    """
    saves, damage = _last_saves(database, job), _damage(database, job)
    return [
        Attempt(
            number=row["attempt"],
            hosts=row["hosts"],
            devices=row["devices"],
            accelerator=row["accelerator"],
            mesh=json.loads(row["mesh"]),
            first_step=row["first_step"],
            last_step=row["last_step"],
            seconds=row["seconds"],
            spent=json.loads(row["spent"] or "{}"),
            heard_step=row["step"] or 0,
            last_save=saves.get(row["attempt"]),
            damage=damage[row["attempt"]],
        )
        for row in database.execute(query, (job,))
    ]


def _last_saves(database: sqlite3.Connection, job: int) -> dict[int, Save]:
    query = """
        SELECT attempt, json_extract(body, '$.step'), cursor FROM events WHERE job = :job AND cursor IN (
            SELECT max(cursor) FROM events INDEXED BY events_by_kind
            WHERE job = :job AND kind = 'saved' GROUP BY attempt
        )
    """
    return {attempt: Save(step, cursor) for attempt, step, cursor in database.execute(query, {"job": job})}


def _damage(database: sqlite3.Connection, job: int) -> dict[int, list[str]]:
    """A worker tells of a checkpoint that it skips only in a notice, with the words of `DamageError`."""
    query = """
        SELECT attempt, body FROM events INDEXED BY events_by_kind
        WHERE job = ? AND kind = 'notice' AND instr(body, ' is damaged: ') ORDER BY cursor
    """
    found = collections.defaultdict(list)
    for attempt, body in database.execute(query, (job,)):
        found[attempt].append(json.loads(body)["text"])
    return found


def paces_of(database: sqlite3.Connection, job: int) -> list[Pace]:
    """Of the last attempt that has taken a step, or else of the last one."""
    query = """
        SELECT attempt, rank, host, process, step, step_seconds, host_seconds FROM paces
        WHERE job = :job AND attempt = (
            SELECT attempt FROM paces WHERE job = :job ORDER BY step_seconds > 0 DESC, attempt DESC LIMIT 1
        ) ORDER BY rank
    """
    return [Pace(*row) for row in database.execute(query, {"job": job})]


def placement_of(database: sqlite3.Connection, job: int) -> Placed | None:
    row = database.execute("SELECT body FROM placements WHERE job = ?", (job,)).fetchone()
    return row and Placed(**json.loads(row[0]))


def description_of(database: sqlite3.Connection, job: int) -> Described | None:
    row = database.execute("SELECT body FROM descriptions WHERE job = ?", (job,)).fetchone()
    return row and Described(**json.loads(row[0]))
