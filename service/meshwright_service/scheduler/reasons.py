"""The scheduler's values of `reason_code`. A worker's own are `meshwright.events.FailureCode`."""

from enum import StrEnum

from meshwright.events import FailureCode


class Reason(StrEnum):
    WAITING_FOR_HOSTS = "waiting_for_hosts"
    WAITING_IN_LINE = "waiting_in_line"
    OVER_QUOTA = "over_quota"
    WAITING_FOR_SWEEP = "waiting_for_sweep"
    CLUSTER_TOO_SMALL = "cluster_too_small"
    INTERRUPTED = "interrupted"
    PREEMPTED = "preempted"
    DISPLACED = "displaced"
    GROWING = "growing"
    TOKENIZING = "tokenizing"
    WORKER_DIED = "worker_died"
    WORKER_HUNG = "worker_hung"
    START_TIMEOUT = "start_timeout"
    HOST_LOST = "host_lost"
    ENDED_EARLY = "ended_early"
    TIME_LIMIT = "time_limit"
    HALVED = "halved"
    SWEEP_STOPPED = "sweep_stopped"
    RESUME_REFUSED = "resume_refused"
    SERVICE_ERROR = "service_error"
    STORE_FULL = "store_full"


FAULTS = frozenset(
    {
        Reason.WORKER_DIED,
        Reason.WORKER_HUNG,
        Reason.START_TIMEOUT,
        Reason.HOST_LOST,
        FailureCode.WORKER_ERROR,
        FailureCode.STORAGE,
    }
)
"""The causes that another attempt may not meet. Any other fails its job at once."""
