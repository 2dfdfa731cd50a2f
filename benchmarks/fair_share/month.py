"""A team's jobs over some days, and how well the cluster was shared meanwhile."""

import collections
import heapq
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.fair_share.cluster import CHIPS_A_NODE, SimulatedCluster, gpu_nodes, spec_of
from meshwright_service.store import Job, Order, State

DAY = 86_400.0
TICK_SECONDS = 300.0
_SIZES = {1: 20, 2: 12, 4: 16, 8: 28, 16: 12, 32: 7, 64: 4, 128: 1}
"""A job's chips, and how often it has so many."""
_MEAN_SECONDS = 8 * 3600.0
_SPREAD = 1.0
_LOAD = 2.0


@dataclass(frozen=True)
class Share:
    quota: int
    part: float
    """The chips that the user held on average, over their quota."""
    only_large: float
    """The part of the time in which each of their waiting jobs was larger than their quota."""


@dataclass(frozen=True)
class Outcome:
    jobs: int
    displacements: int
    held: float
    """The share of the chips that jobs held, while any job waited."""
    training: float
    """The same, without the time in which jobs started or saved to leave."""
    contended_days: float
    """For which every user had a job waiting."""
    shares: list[Share]
    """Each user's in that time, the smallest first."""


def quotas_of(users: int, chips: int, draws: random.Random) -> dict[str, int]:
    """Each is at least 4, and a few users have far more than most."""
    quotas = dict.fromkeys((f"user{number}" for number in range(users)), 4)
    weights = [draws.lognormvariate(0, 0.8) for _ in quotas]
    for user in draws.choices(list(quotas), weights, k=(chips - 4 * users) // 4):
        quotas[user] += 4
    return quotas


def submissions(
    user: str, quota: int, days: float, seed: int
) -> Iterator[tuple[float, str, int, int, float]]:
    """The time, owner, chips, priority and length of each job.

    A user asks for twice their quota, in jobs of which some are larger than that quota. In the first half of
    the time they are away as often as not, for about two days on end.
    """
    draws, time = random.Random(f"{seed} {user}"), 0.0
    sizes = {
        size: weight if size <= quota else weight / 5 for size, weight in _SIZES.items() if size <= 4 * quota
    }
    mean = sum(size * weight for size, weight in sizes.items()) / sum(sizes.values())
    is_away, changes_at = draws.random() < 0.5, draws.expovariate(1 / (2 * DAY))
    while (time := time + draws.expovariate(_LOAD * quota / (mean * _MEAN_SECONDS))) < days * DAY:
        while time > changes_at:
            is_away, changes_at = not is_away, changes_at + draws.expovariate(1 / (2 * DAY))
        if not is_away or time > days * DAY / 2:
            seconds = draws.lognormvariate(math.log(_MEAN_SECONDS) - _SPREAD**2 / 2, _SPREAD)
            (chips,), priority = draws.choices(list(sizes), list(sizes.values())), int(draws.random() < 0.1)
            yield time, user, chips, priority, seconds


def simulate(users: int, chips: int, days: float, seed: int, tick: float = TICK_SECONDS) -> Outcome:
    """The scheduler decides every `tick` seconds. Chips do not count as used while they wait for that."""
    quotas = quotas_of(users, chips, random.Random(seed))
    cluster = SimulatedCluster(gpu_nodes(chips // CHIPS_A_NODE), quotas)
    arrivals = collections.deque(heapq.merge(*(submissions(*user, days, seed) for user in quotas.items())))
    kinds: dict[str, tuple[str, bool]] = {}
    """By job, its owner and whether it is larger than their quota."""
    live = collections.Counter[tuple[str, bool]]()
    waited = contended = held = training = 0.0
    by_user, only_large = dict.fromkeys(quotas, 0.0), dict.fromkeys(quotas, 0.0)
    while cluster.now < days * DAY:
        while arrivals and arrivals[0][0] <= cluster.now:
            _, user, size, priority, length = arrivals.popleft()
            kinds[cluster.submit(user, spec_of(size, priority), length)] = kind = user, size > quotas[user]
            live[kind] += 1
        cluster.run_pass()
        while cluster.ended:
            live[kinds.pop(cluster.ended.pop().id)] -= 1
        holders = {job.id: job for job in cluster.holders}
        waiting = live - collections.Counter(kinds[name] for name in holders)
        # A job that ends before the next decision holds nothing from then on.
        trains = {
            name: min(cluster.seconds_to_news(job), tick) for name, job in holders.items() if _trains(job)
        }
        if waiting:
            waited += tick
            held += sum(job.chips * trains.get(name, tick) for name, job in holders.items())
            training += sum(holders[name].chips * seconds for name, seconds in trains.items())
        if len({user for user, _ in waiting}) == users:
            contended += tick
            for name, job in holders.items():
                by_user[job.owner] += job.chips * trains.get(name, tick)
            for user in quotas:
                only_large[user] += 0 if waiting[user, False] else tick
        cluster.now += tick
    shares = [
        Share(quota, by_user[user] / contended / quota, only_large[user] / contended)
        for user, quota in quotas.items()
        if contended
    ]
    return Outcome(
        jobs=cluster.submitted,
        displacements=len(cluster.displacements),
        held=held / (waited * chips) if waited else math.nan,
        training=training / (waited * chips) if waited else math.nan,
        contended_days=contended / DAY,
        shares=sorted(shares, key=lambda share: share.part),
    )


def _trains(job: Job) -> bool:
    return job.state is State.RUNNING and job.gang is not None and job.gang.order is Order.RUN
