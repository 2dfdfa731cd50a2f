"""The time that the scheduler takes to decide, with very many jobs waiting."""

import dataclasses
import heapq
import itertools
import math
import random
import time

from benchmarks.fair_share.cluster import CHIPS_A_NODE, SAVE_SECONDS, SimulatedCluster, gpu_nodes, spec_of
from benchmarks.fair_share.month import quotas_of, submissions
from meshwright_service.scheduler.decision import decide
from meshwright_service.scheduler.needs import needs_of
from meshwright_service.store import State

_PASSES = 30


def pass_seconds(users: int, chips: int, waiting: int, seed: int) -> tuple[list[float], list[float]]:
    """The CPU time of each decision, and that of working out the autoscaler's request after it.

    Each pass is the first after a job has ended, so it also places and displaces others.
    """
    draws = random.Random(seed)
    quotas = quotas_of(users, chips, draws)
    cluster = SimulatedCluster(gpu_nodes(chips // CHIPS_A_NODE), quotas)
    jobs = heapq.merge(*(submissions(*user, math.inf, seed) for user in quotas.items()))
    growing = dataclasses.replace(cluster.capacity, can_grow=True)
    times: list[float] = []
    asking: list[float] = []
    while len(times) < _PASSES:
        while missing := max(waiting - len(cluster.waiting), 0):
            for _, user, size, priority, length in itertools.islice(jobs, missing):
                cluster.submit(user, spec_of(size, priority), length)
            cluster.run_pass()
        cluster.run_pass()
        cluster.now += SAVE_SECONDS
        if running := [job for job in cluster.holders if job.state is State.RUNNING]:
            cluster.finish_now((ending := draws.choice(running)).id)
            live = [job for job in cluster.jobs.values() if job is not ending]
            began = time.process_time()
            decide(live, {}, cluster.capacity, cluster.shares, cluster.now, False, watching_since=cluster.now)
            times.append((decided := time.process_time()) - began)
            needs_of(live, growing, cluster.shares, cluster.now)
            asking.append(time.process_time() - decided)
    return times, asking
