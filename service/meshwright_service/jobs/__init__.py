"""The operations that the API and the dashboard share. Each takes its caller, and `permissions` checks that.

A mistake in a request raises `InputError`.
"""

from collections.abc import Set
from dataclasses import dataclass

from meshwright.storage import StorageRoot
from meshwright_service.cluster import Cluster, Relay
from meshwright_service.jobs.admission import check_secrets
from meshwright_service.jobs.deliveries import Deliveries
from meshwright_service.jobs.destinations import allowed_hosts, hosts_of
from meshwright_service.jobs.errors import (
    Conflict,
    Denied,
    DuplicateRequest,
    NotFound,
    PlanFailed,
    UnknownJob,
)
from meshwright_service.jobs.intake import Intake
from meshwright_service.jobs.operations import Jobs, NodeUse
from meshwright_service.jobs.permissions import Act, Principal, may
from meshwright_service.jobs.sweeps import Ranking, Sweeps
from meshwright_service.jobs.usage import Share, Usage
from meshwright_service.jobs.users import Account, Changes, Users, token_digest
from meshwright_service.store import Store


@dataclass(frozen=True)
class Operations:
    jobs: Jobs
    sweeps: Sweeps
    users: Users

    @classmethod
    def on(
        cls, store: Store, cluster: Cluster, storage: StorageRoot, token: str, hosts: Set[str] = frozenset()
    ) -> "Operations":
        """`token` is the first admin's. `hosts` are those to which trackers and webhooks may send."""
        intake = Intake(store, cluster, storage, hosts)
        jobs = Jobs(store, cluster, intake)
        return cls(jobs, Sweeps(store, intake, jobs), Users(store, token, not isinstance(cluster, Relay)))


__all__ = [
    "Account",
    "Act",
    "Changes",
    "Conflict",
    "Deliveries",
    "Denied",
    "DuplicateRequest",
    "Jobs",
    "NodeUse",
    "NotFound",
    "Operations",
    "PlanFailed",
    "Principal",
    "Ranking",
    "Share",
    "Sweeps",
    "UnknownJob",
    "Usage",
    "Users",
    "allowed_hosts",
    "check_secrets",
    "hosts_of",
    "may",
    "token_digest",
]
