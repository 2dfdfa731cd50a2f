"""How much text a job may keep. The oldest goes, and a line in its place says how much."""

import json
import sqlite3

from meshwright.events.texts import LINE_OVERHEAD_BYTES, MOST_LOG_BYTES

MOST_NOTICES = 1_000
EVERY_RANK = -1
"""The rank of the service's own lines. Of those, only the one that says what was dropped is `printed`."""

_SIZE = f"length(CAST(text AS BLOB)) + {LINE_OVERHEAD_BYTES}"


def trim_log(database: sqlite3.Connection, job: int, counted: int) -> None:
    """Counts the lines after the cursor `counted`, and drops as many old ones as that makes necessary."""
    lines = f"SELECT cursor, {_SIZE} AS size FROM logs WHERE job = ?"
    (added,) = database.execute(
        f"SELECT total(size) FROM ({lines} AND cursor > ?)", (job, counted)
    ).fetchone()
    size, dropped = database.execute(
        "SELECT log_bytes + ?, dropped_lines FROM jobs WHERE number = ?", (int(added), job)
    ).fetchone()
    if size > MOST_LOG_BYTES:
        oldest = database.execute(
            f"{lines} AND NOT (printed AND rank = ?) ORDER BY cursor", (job, EVERY_RANK)
        )
        while size > MOST_LOG_BYTES:
            last = oldest.fetchone()
            size, dropped = size - last["size"], dropped + 1
        oldest.close()
        database.execute("DELETE FROM logs WHERE job = ? AND cursor < ?", (job, last["cursor"]))
        text = f"[{dropped:,} earlier lines were dropped: a job keeps {MOST_LOG_BYTES // 2**20} MiB of log]"
        database.execute(
            "UPDATE logs SET rank = ?, text = ?, printed = 1 WHERE job = ? AND cursor = ?",
            (EVERY_RANK, text, job, last["cursor"]),
        )
    database.execute(
        "UPDATE jobs SET log_bytes = ?, dropped_lines = ? WHERE number = ?", (size, dropped, job)
    )


def trim_notices(database: sqlite3.Connection, job: int, added: int) -> None:
    database.execute("UPDATE jobs SET notices = notices + ? WHERE number = ?", (added, job))
    (count,) = database.execute("SELECT notices FROM jobs WHERE number = ?", (job,)).fetchone()
    if count <= MOST_NOTICES:
        return
    notices = "events INDEXED BY notices WHERE job = ? AND kind = 'notice'"
    (last,) = database.execute(
        f"SELECT cursor FROM {notices} ORDER BY cursor DESC LIMIT 1 OFFSET ?", (job, MOST_NOTICES)
    ).fetchone()
    database.execute(f"DELETE FROM {notices} AND cursor < ?", (job, last))
    text = f"[{count - MOST_NOTICES:,} earlier notices were dropped: a job keeps {MOST_NOTICES:,}]"
    database.execute(
        "UPDATE events SET body = ? WHERE job = ? AND cursor = ?", (json.dumps({"text": text}), job, last)
    )
