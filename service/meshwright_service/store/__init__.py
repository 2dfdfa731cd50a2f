"""The only truth about jobs: SQLite tables, and the values that they hold."""

from meshwright_service.store.attempts import Attempt, Pace
from meshwright_service.store.database import StoreError
from meshwright_service.store.history import Entry, StateChange, Update
from meshwright_service.store.records import Cause, Gang, Job, Order, Rank, Recovery, State, StoredCheckpoint
from meshwright_service.store.reports import Reports, Snapshot
from meshwright_service.store.tables import Store
from meshwright_service.store.volume import EVERY_RANK

__all__ = [
    "EVERY_RANK",
    "Attempt",
    "Cause",
    "Entry",
    "Gang",
    "Job",
    "Order",
    "Pace",
    "Rank",
    "Recovery",
    "Reports",
    "Snapshot",
    "State",
    "StateChange",
    "Store",
    "StoreError",
    "StoredCheckpoint",
    "Update",
]
