"""The scheduler's values of `reason_code`. A worker's own are `meshwright.events.FailureCode`."""

from enum import StrEnum


class Reason(StrEnum):
    WAITING_FOR_HOSTS = "waiting_for_hosts"
    WAITING_IN_LINE = "waiting_in_line"
    CLUSTER_TOO_SMALL = "cluster_too_small"
    INTERRUPTED = "interrupted"
    WORKER_DIED = "worker_died"
    HOST_LOST = "host_lost"
