"""The scheduler's core: a function from jobs, news and capacity to what should be stored."""

from collections.abc import Mapping, Sequence

from meshwright_service.cluster import Capacity, Sighting
from meshwright_service.scheduler.changes import Changes
from meshwright_service.scheduler.ending import alone
from meshwright_service.scheduler.life_cycle import advance, enforce_time_limit, refund_lost_node
from meshwright_service.scheduler.observation import observe
from meshwright_service.scheduler.preparing import start_preparing
from meshwright_service.scheduler.queue import admit
from meshwright_service.scheduler.shares import Shares
from meshwright_service.scheduler.supervision import supervise
from meshwright_service.store import Job, Update


def decide(
    jobs: Sequence[Job],
    sightings: Mapping[str, Sighting],
    capacity: Capacity,
    shares: Shares,
    now: float,
    draining: bool,
    watching_since: float = 0.0,
) -> list[Update]:
    """An update for each job that changes. `jobs` are the live ones, oldest first; `sightings` are by gang.

    News of a gang that its job no longer has is never looked at, so an old attempt changes nothing.
    """
    changes = Changes(jobs, now)
    for age, job in enumerate(jobs):
        if not (job.gang or job.recovery.retries or (job.recovery.held_seconds and job.time_limit_hours)):
            continue  # Most of a long queue.
        with alone(update := changes[age]):
            refund_lost_node(update, capacity)
            if update.job.gang is not None:
                observe(update, sighting := sightings.get(update.job.gang.name, Sighting()))
                supervise(update, watching_since, sighting.lag)
                advance(update, capacity, draining, sighting.lag)
            enforce_time_limit(update)
    if not draining:
        start_preparing(changes, capacity.nodes)
        admit(changes, capacity, shares)
    return changes.made()
