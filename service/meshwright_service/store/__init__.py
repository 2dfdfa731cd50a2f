"""The only truth about jobs: SQLite tables, and the values that they hold."""

from meshwright_service.store.attempts import Attempt, Pace
from meshwright_service.store.database import StoreError, StoreFull
from meshwright_service.store.history import Entry, Mark, StateChange, Update
from meshwright_service.store.records import (
    Cause,
    Ended,
    Gang,
    Job,
    Order,
    Rank,
    Recovery,
    Resume,
    State,
    StoredCheckpoint,
)
from meshwright_service.store.reports import Reports, Snapshot
from meshwright_service.store.tables import Store
from meshwright_service.store.volume import EVERY_RANK

__all__ = [
    "EVERY_RANK",
    "Attempt",
    "Cause",
    "Ended",
    "Entry",
    "Gang",
    "Job",
    "Mark",
    "Order",
    "Pace",
    "Rank",
    "Recovery",
    "Reports",
    "Resume",
    "Snapshot",
    "State",
    "StateChange",
    "Store",
    "StoreError",
    "StoreFull",
    "StoredCheckpoint",
    "Update",
]
