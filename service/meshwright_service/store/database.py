"""Opening the SQLite file and bringing it to the present format."""

import sqlite3
from pathlib import Path

from meshwright_service.store import summaries
from meshwright_service.store.migrations import MIGRATIONS


class StoreError(Exception):
    """The store cannot be opened or written. The message is one line."""


class StoreFull(StoreError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"The disk that holds the service's store is full ({path.parent}). Jobs train on, and can be "
            "stopped or deleted, but nothing else is recorded or started. Make room, or delete a job."
        )


def is_full(error: sqlite3.Error) -> bool:
    """SQLite reports a quota, and an index of its log that cannot grow, as errors of I/O."""
    return getattr(error, "sqlite_errorname", "") in (
        "SQLITE_FULL",
        "SQLITE_IOERR_WRITE",
        "SQLITE_IOERR_SHMSIZE",
    )


def open_database(path: Path) -> sqlite3.Connection:
    try:
        # Opened by the thread that starts the service, and from then on used by the event loop alone.
        database = sqlite3.connect(path, check_same_thread=False)
        database.row_factory = sqlite3.Row
        try:
            _migrate(database, path)
            summaries.catch_up(database)
        except BaseException:
            database.close()
            raise
    except sqlite3.Error as error:
        raise StoreError(f"Cannot open the store {path}: {error}.") from None
    return database


def _migrate(database: sqlite3.Connection, path: Path) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The store {path} has format {version}, and this Meshwright reads up to {len(MIGRATIONS)}. "
            "Upgrade Meshwright, or use another MESHWRIGHT_HOME."
        )
    # A deleted job's code gives its space back to the disk.
    database.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_size_limit = 8388608;")
    # FULL, because a job that was acknowledged must survive a power cut.
    database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;")
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        database.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")


def insert(database: sqlite3.Connection, table: str, **columns: object) -> None:
    marks = ", ".join("?" * len(columns))
    database.execute(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", [*columns.values()])
