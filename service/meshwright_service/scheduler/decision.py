"""The scheduler's core: a function from jobs, news and capacity to what should be stored."""

from collections.abc import Mapping, Sequence

from meshwright_service.cluster import Capacity, Sighting
from meshwright_service.scheduler.ending import alone
from meshwright_service.scheduler.life_cycle import advance, refund_lost_node
from meshwright_service.scheduler.observation import observe
from meshwright_service.scheduler.queue import admit
from meshwright_service.scheduler.supervision import supervise
from meshwright_service.store import Job, Update


def decide(
    jobs: Sequence[Job],
    sightings: Mapping[str, Sighting],
    capacity: Capacity,
    now: float,
    draining: bool,
    watching_since: float = 0.0,
) -> list[Update]:
    """An update for each job that changes. `jobs` are the live ones, oldest first; `sightings` are by gang.

    News of a gang that its job no longer has is never looked at, so an old attempt changes nothing.
    """
    updates = [Update(job, now) for job in jobs]
    for update in updates:
        with alone(update):
            refund_lost_node(update, capacity)
            if update.job.gang is not None:
                observe(update, sighting := sightings.get(update.job.gang.name, Sighting()))
                supervise(update, watching_since, sighting.lag)
                advance(update, capacity, draining, sighting.lag)
    if not draining:
        admit(updates, capacity)
    return [update for job, update in zip(jobs, updates, strict=True) if update.entries or update.job != job]
