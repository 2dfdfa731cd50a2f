"""The long reads of the dashboard and of Prometheus. They have a connection and a thread of their own."""

import asyncio
import concurrent.futures
import sqlite3
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

from meshwright.events import Described, Evaluated, ExpertLoads, Output, Placed, Sampled, Scored, Step
from meshwright.spec.credentials import hide_credentials
from meshwright_service.store import (
    deliveries,
    evaluations,
    ledger,
    listing,
    rows,
    scored,
    summaries,
    sweeps,
    users,
)
from meshwright_service.store.attempts import (
    Attempt,
    Pace,
    attempts_of,
    description_of,
    paces_of,
    placement_of,
)
from meshwright_service.store.history import Entry
from meshwright_service.store.listing import Selection
from meshwright_service.store.records import Job, State, StoredCheckpoint
from meshwright_service.store.sweeps import Sweep
from meshwright_service.store.volume import EVERY_RANK

_Result = TypeVar("_Result")


class Snapshot:
    """The store at one moment. A job that is not there has no rows."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def job(self, job_id: str) -> Job | None:
        """As users see it."""
        return next((job.shown for job in listing.whole_jobs(self._database, "id = ?", job_id)), None)

    def page(self, selection: Selection, position: int | None, limit: int) -> tuple[list[Job], int | None]:
        found, following = listing.page(self._database, selection, position, limit)
        return [job.shown for job in found], following

    def counts(self, selection: Selection) -> dict[State, int]:
        return listing.counts(self._database, selection)

    def sweeps(self, before: int | None, limit: int) -> tuple[list[Sweep], int | None]:
        return sweeps.page(self._database, before, limit)

    def runs(self, sweep: Sweep) -> list[Job]:
        return [job.shown for job in sweeps.runs(self._database, sweep)]

    def holdings(self, since: float) -> list[ledger.Holding]:
        return ledger.holdings(self._database, since)

    def actions(self, user: str, subject: str, before: int | None, limit: int) -> list[users.Action]:
        return users.actions(self._database, user, subject, before, limit)

    def missing(self, job_ids: Collection[str]) -> list[str]:
        return [job_id for job_id in job_ids if not self._number(job_id)]

    def failures(self, since: float) -> list[tuple[str, str, str]]:
        """The id, name and reason code of each job that has failed since then, and is still failed."""
        query = """
            SELECT id, json_extract(outline, '$[0].name'), reason_code FROM jobs WHERE state = 'failed' AND (
                SELECT time FROM events INDEXED BY events_by_kind
                WHERE job = number AND kind = 'state' ORDER BY cursor DESC LIMIT 1
            ) > ?
        """
        return [(id, hide_credentials(name), code) for id, name, code in self._query(query, since)]

    def version(self, job_id: str) -> int:
        """It rises with each step, checkpoint and change of state."""
        newest = "ifnull((SELECT max(cursor) FROM {} WHERE job = ?), 0)"
        query = f"SELECT max({newest.format('metrics')}, {newest.format('events')})"
        return self._query(query, *[self._number(job_id)] * 2).fetchone()[0]

    def events(self, job_id: str, kind: str, last: int = -1) -> list[Entry]:
        """All of one kind, or the `last` few, in order."""
        query = (
            "SELECT * FROM events INDEXED BY events_by_kind WHERE job = ? AND kind = ? ORDER BY cursor DESC"
        )
        found = self._query(f"{query} LIMIT ?", self._number(job_id), kind, last).fetchall()
        return [rows.entry_of(row, rows.event_of(row)) for row in reversed(found)]

    def last_steps(self, job_id: str, count: int) -> list[Entry]:
        query = f"SELECT * FROM {listing.METRICS} WHERE job = ? AND hidden = 0 ORDER BY step DESC LIMIT ?"
        found = self._query(query, self._number(job_id), count).fetchall()
        return [rows.entry_of(row, rows.step_of(row)) for row in reversed(found)]

    def steps(self, job_id: str, after: int, limit: int) -> list[Step]:
        return listing.steps(self._database, self._number(job_id), after, limit)

    def timed_steps(self, job_id: str, after: int, limit: int) -> list[Entry]:
        return listing.timed_steps(self._database, self._number(job_id), after, limit)

    def last_resume(self, job_id: str) -> int:
        return deliveries.last_resume(self._database, self._number(job_id))

    def initial_evaluation(self, job_id: str) -> Evaluated | None:
        return evaluations.initial(self._database, self._number(job_id))

    def last_evaluation(self, job_id: str) -> Step | None:
        query = f"SELECT * FROM {listing.EVALUATIONS} WHERE job = ? AND hidden = 0 AND evaluated = 1"
        row = self._query(f"{query} ORDER BY step DESC LIMIT 1", self._number(job_id)).fetchone()
        return row and rows.step_of(row)

    def sampled_steps(self, job_id: str) -> list[int]:
        return evaluations.sampled_steps(self._database, self._number(job_id))

    def samples(self, job_id: str, first: int, limit: int) -> list[Sampled]:
        """The answers to the sample prompts, from step `first` on."""
        return evaluations.samples(self._database, self._number(job_id), first, limit)

    def scored_steps(self, job_id: str) -> list[int]:
        return scored.steps(self._database, self._number(job_id))

    def scored(self, job_id: str, first: int, limit: int) -> list[Scored]:
        """The scored answers, from step `first` on."""
        return scored.since(self._database, self._number(job_id), first, limit)

    def expert_loads(self, job_id: str) -> ExpertLoads | None:
        """Of the last logged step. No earlier ones are kept."""
        found = (entry.event for entry in self.events(job_id, "expert_loads", 1))
        return next((event for event in found if isinstance(event, ExpertLoads)), None)

    def nearest_steps(self, job_id: str, first: int, last: int) -> list[int]:
        """For a range that holds fewer than two logged steps, those in it and next to it. Else none."""
        query = f"SELECT step FROM {listing.METRICS} WHERE job = ? AND hidden = 0 AND step BETWEEN ? AND ?"

        def two(low: int, high: int, order: str = "") -> list[int]:
            found = self._query(f"{query} ORDER BY step {order} LIMIT 2", self._number(job_id), low, high)
            return [step for (step,) in found]

        if len(inside := two(first, last)) == 2:
            return []
        before, after = two(0, first - 1, "DESC"), two(min(last, summaries.NO_END) + 1, summaries.NO_END)
        nearest = [*before[:1], *inside, *after[:1]]
        return nearest if len(nearest) > 1 else sorted([*before, *inside, *after])

    def saved_at(self, job_id: str) -> float | None:
        """When the newest checkpoint that still counts was saved."""
        query = """
            SELECT time FROM events INDEXED BY events_by_kind WHERE job = ? AND kind = 'saved'
            AND json_extract(body, '$.step') = (SELECT max(step) FROM checkpoints WHERE job = ?)
            ORDER BY cursor DESC LIMIT 1
        """
        row = self._query(query, *[self._number(job_id)] * 2).fetchone()
        return row and row[0]

    def blocks(self, job_id: str, first: int, last: int) -> list[summaries.Block]:
        return summaries.blocks(self._database, self._number(job_id), first, last)

    def checkpoints(self, job_id: str) -> list[StoredCheckpoint]:
        return listing.checkpoints(self._database, self._number(job_id))

    def rated(self, job_id: str, found: Sequence[StoredCheckpoint]) -> list[StoredCheckpoint]:
        return listing.rated(self._database, self._number(job_id), found)

    def best_checkpoint(self, job_id: str) -> int | None:
        return next(
            (each.step for each in self.rated(job_id, self.checkpoints(job_id)) if each.is_best), None
        )

    def result(self, job_id: str) -> str | None:
        """The JSON of what a script last returned."""
        row = self._query("SELECT json FROM results WHERE job = ?", self._number(job_id)).fetchone()
        return row and row[0]

    def attempts(self, job_id: str) -> list[Attempt]:
        return attempts_of(self._database, self._number(job_id))

    def paces(self, job_id: str) -> list[Pace]:
        return paces_of(self._database, self._number(job_id))

    def placement(self, job_id: str) -> Placed | None:
        return placement_of(self._database, self._number(job_id))

    def description(self, job_id: str) -> Described | None:
        return description_of(self._database, self._number(job_id))

    def log(self, job_id: str, rank: int | None, text: str, before: int | None, limit: int) -> list[Entry]:
        """The last lines before that cursor which hold `text`, in any case."""
        query = "SELECT * FROM logs WHERE job = ? AND cursor < ?"
        values: list[object] = [self._number(job_id), before or 2**63 - 1]
        if rank is not None:
            query, values = f"{query} AND rank IN (?, {EVERY_RANK})", [*values, rank]
        if text:
            # SQLite folds only ASCII, and does that many times faster.
            fold = "lower" if text.isascii() else "folded"
            query, values = f"{query} AND instr({fold}(text), ?)", [*values, text.casefold()]
        found = self._query(f"{query} ORDER BY cursor DESC LIMIT ?", *values, limit).fetchall()
        return [rows.entry_of(row, Output(row["text"]), row["rank"]) for row in reversed(found)]

    def _number(self, job_id: str) -> int:
        return listing.number_of(self._database, job_id)

    def _query(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._database.execute(statement, values)


class Reports:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        self._database.execute("PRAGMA query_only = ON")
        self._database.row_factory = sqlite3.Row
        self._database.create_function("folded", 1, str.casefold, deterministic=True)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "reports")

    async def read(self, work: Callable[[Snapshot], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._read, work)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._database.close()

    def _read(self, work: Callable[[Snapshot], _Result]) -> _Result:
        self._database.execute("BEGIN")
        try:
            return work(Snapshot(self._database))
        finally:
            self._database.rollback()
