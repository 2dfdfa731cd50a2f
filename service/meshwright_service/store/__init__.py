"""The only truth about jobs: SQLite tables, and the values that they hold."""

from meshwright_protos.v1.limits import FIRST_ADMIN
from meshwright_service.store.attempts import Attempt, Pace
from meshwright_service.store.database import StoreError, StoreFull
from meshwright_service.store.deliveries import Delivery, Transition
from meshwright_service.store.history import Entry, Mark, StateChange, Update
from meshwright_service.store.ledger import Holding, RecentUse
from meshwright_service.store.listing import SORTS, Selection
from meshwright_service.store.records import (
    HALVING_FACTOR,
    WAITING,
    Cause,
    Ended,
    Gang,
    Job,
    Order,
    Rank,
    Recovery,
    Resume,
    Run,
    State,
    StoredCheckpoint,
)
from meshwright_service.store.reports import Reports, Snapshot
from meshwright_service.store.sweeps import Sweep
from meshwright_service.store.tables import Store
from meshwright_service.store.users import Action, Role, User
from meshwright_service.store.volume import EVERY_RANK

__all__ = [
    "EVERY_RANK",
    "FIRST_ADMIN",
    "HALVING_FACTOR",
    "SORTS",
    "WAITING",
    "Action",
    "Attempt",
    "Cause",
    "Delivery",
    "Ended",
    "Entry",
    "Gang",
    "Holding",
    "Job",
    "Mark",
    "Order",
    "Pace",
    "Rank",
    "RecentUse",
    "Recovery",
    "Reports",
    "Resume",
    "Role",
    "Run",
    "Selection",
    "Snapshot",
    "State",
    "StateChange",
    "Store",
    "StoreError",
    "StoreFull",
    "StoredCheckpoint",
    "Sweep",
    "Transition",
    "Update",
    "User",
]
