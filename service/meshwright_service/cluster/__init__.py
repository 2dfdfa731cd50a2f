"""The only code that imports Ray. Importing this package does not: `connect` does."""

from meshwright_service.cluster.archive import check_archive
from meshwright_service.cluster.connection import MOST_CPU_HOSTS, connect, reach
from meshwright_service.cluster.environment import PASSED_VARIABLES
from meshwright_service.cluster.interface import (
    Capacity,
    Cluster,
    ClusterError,
    Need,
    Node,
    Record,
    Relay,
    Sighting,
    Wish,
    Work,
)

__all__ = [
    "MOST_CPU_HOSTS",
    "PASSED_VARIABLES",
    "Capacity",
    "Cluster",
    "ClusterError",
    "Need",
    "Node",
    "Record",
    "Relay",
    "Sighting",
    "Wish",
    "Work",
    "check_archive",
    "connect",
    "reach",
]
