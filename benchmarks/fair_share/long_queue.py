"""The time that the scheduler takes to decide, with very many jobs waiting."""

import itertools
import random
import time

from benchmarks.fair_share.cluster import CHIPS_A_NODE, SAVE_SECONDS, SimulatedCluster, gpu_nodes, spec_of
from benchmarks.fair_share.month import quotas_of, submissions
from meshwright_service.scheduler.decision import decide
from meshwright_service.store import State

_PASSES = 30


def pass_seconds(users: int, chips: int, waiting: int, seed: int) -> list[float]:
    """Each pass is the first after a job has ended, so it also places and displaces others."""
    draws = random.Random(seed)
    quotas = quotas_of(users, chips, draws)
    cluster = SimulatedCluster(gpu_nodes(chips // CHIPS_A_NODE), quotas)
    jobs = sorted(itertools.chain(*(submissions(*user, 60, seed) for user in quotas.items())))
    for _, user, size, priority, length in jobs:
        cluster.submit(user, spec_of(size, priority), length)
        if len(cluster.jobs) >= waiting + chips:
            break
    times: list[float] = []
    while len(times) < _PASSES:
        cluster.run_pass()
        cluster.now += SAVE_SECONDS
        if running := [job for job in cluster.holders if job.state is State.RUNNING]:
            assert len(cluster.waiting) >= waiting
            cluster.finish_now((ending := draws.choice(running)).id)
            live = [job for job in cluster.jobs.values() if job is not ending]
            began = time.perf_counter()
            decide(live, {}, cluster.capacity, cluster.shares, cluster.now, False, watching_since=cluster.now)
            times.append(time.perf_counter() - began)
    return times
