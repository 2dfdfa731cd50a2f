"""Properties of the queue, over random histories of several users."""

import collections

from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks.fair_share.cluster import SimulatedCluster, gpu_nodes, spec_of
from meshwright_service.scheduler import Demand, free_nodes
from meshwright_service.scheduler.placement import place

USERS = ("ada", "bo", "cy")
HOUR = 3600.0
FOR_EVER = 1e12
SIZES = (1, 2, 4, 8, 16, 24, 32)
KINDS = ("fixed", "fixed", "fixed", "elastic", "script")
ANY_QUOTAS = st.tuples(*[st.sampled_from([None, 0, 4, 8, 12, 16, 24])] * 3)
STEADY_QUOTAS = [(None,) * 3, (32, 32, 32), (None, 32, 8), (16, 16, 16), (8, 8, 16), (0, 0, 0)]
A_LOAN = [("submit", "ada", 32, 1, "fixed"), ("submit", "bo", 8, 0, "fixed")]
RIVALS = [("submit", "ada", 32, 0, "fixed"), ("submit", "bo", 32, 0, "fixed"), ("wait", 1), ("wait", 50)]
"""Whichever of the two runs soon has used more than the other."""

examples = settings(max_examples=60, deadline=None)


def histories(sizes=SIZES, priorities=(0, 0, 0, 1, 2), kinds=KINDS):
    submit = st.tuples(st.just("submit"), *map(st.sampled_from, (USERS, sizes, priorities, kinds)))
    finish = st.tuples(st.just("finish"), st.integers(0, 99))
    wait = st.tuples(st.just("wait"), st.sampled_from([1, 50]))
    return st.lists(st.one_of(submit, submit, submit, finish, wait), min_size=8, max_size=30)


def settle(cluster):
    """Lets every start, save and growth end."""
    quiet = 0
    for _ in range(200):
        cluster.run_pass()
        quiet = 0 if cluster.next_news < cluster.now + HOUR else quiet + 1
        if quiet == 3:
            return
        cluster.now += 60
    raise AssertionError(f"the queue never comes to rest: {cluster.displacements[-6:]}")


def replay(quotas, history):
    """Yields a cluster of 32 chips at rest after each event, with the event."""
    cluster = SimulatedCluster(gpu_nodes(4), dict(zip(USERS, quotas, strict=True)))
    for event in history:
        match event:
            case "submit", user, chips, priority, kind:
                cluster.submit(user, spec_of(chips, priority, kind), FOR_EVER)
            case "finish", number if cluster.holders:
                cluster.finish_now(cluster.holders[number % len(cluster.holders)].id)
            case "wait", hours:
                cluster.now += hours * HOUR
        settle(cluster)
        yield cluster, event


def least(job):
    return Demand.least_of(job.full_spec)


def fits_beside(cluster, job, holders, size=None):
    held = [rank for each in holders for rank in each.ranks]
    return place(size or least(job), free_nodes(cluster.capacity.nodes, held))


def could_be_covered(cluster, job):
    return cluster.quotas[job.owner] is None or least(job).chips <= cluster.quotas[job.owner]


def waits_behind_a_claim(cluster, script):
    """A script never gives chips back, so it is kept off those that are being gathered for another job."""
    return any(
        job is not script and job.priority >= script.priority and could_be_covered(cluster, job)
        for job in cluster.waiting
    )


def held_by_user(cluster):
    held = collections.Counter()
    for job in cluster.holders:
        held[job.owner] += job.chips
    return held


def is_within_quota(cluster, job):
    quota = cluster.quotas[job.owner]
    return quota is None or held_by_user(cluster)[job.owner] + least(job).chips <= quota


@examples
@given(st.sampled_from([(8, 8, 16), (0, 8, 24), (8, 8, 8)]), histories(sizes=(8, 16, 24, 32)))
@example((8, 8, 16), A_LOAN)
def test_where_the_quotas_fit_the_cluster_no_job_within_its_quota_ever_waits(quotas, history):
    for cluster, _ in replay(quotas, history):
        assert [job.id for job in cluster.waiting if is_within_quota(cluster, job)] == []


@examples
@given(ANY_QUOTAS, histories())
@example((8, 8, 16), A_LOAN)
def test_no_job_within_its_quota_waits_for_a_user_who_is_over_theirs(quotas, history):
    for cluster, _ in replay(quotas, history):
        left, covered = dict(cluster.quotas), []
        for job in sorted(cluster.holders, key=lambda job: (not job.is_script, -job.priority)):
            if left[job.owner] is None:
                covered.append(job)
            elif job.chips <= left[job.owner] or job.is_elastic:  # Part of an elastic job may be covered.
                covered.append(job)
                left[job.owner] -= job.chips * (job.chips <= left[job.owner])
        for job in cluster.waiting:
            if is_within_quota(cluster, job) and fits_beside(cluster, job, covered):
                assert job.is_script
                assert waits_behind_a_claim(cluster, job)


@examples
@given(ANY_QUOTAS, histories())
@example((8, 8, 8), [("submit", "ada", 16, 0, "fixed"), ("submit", "bo", 32, 0, "elastic"), ("finish", 0)])
def test_no_chip_idles_that_a_waiting_job_could_use_and_no_script_borrows(quotas, history):
    for cluster, _ in replay(quotas, history):
        for job in cluster.waiting:
            if fits_beside(cluster, job, cluster.holders):
                assert job.is_script
                assert not is_within_quota(cluster, job) or waits_behind_a_claim(cluster, job)
        for job in (job for job in cluster.holders if job.is_shrunk):
            others = [other for other in cluster.holders if other is not job]
            assert not fits_beside(cluster, job, others, Demand.of(job.full_spec))
        for user, quota in cluster.quotas.items():
            scripts = sum(job.chips for job in cluster.holders if job.owner == user and job.is_script)
            assert quota is None or scripts <= quota
        used = collections.Counter()
        for rank in (rank for job in cluster.holders for rank in job.ranks):
            used[rank.node] += rank.chips
        assert max(used.values(), default=0) <= 8


@examples
@given(ANY_QUOTAS, histories())
@example((0, 0, 0), RIVALS)
def test_no_two_jobs_displace_each_other_unless_a_job_came_or_ended_between(quotas, history):
    seen, pairs = 0, set()
    for cluster, event in replay(quotas, history):
        if event[0] != "wait":
            pairs = set()
        pairs |= {(each.by, each.job) for each in cluster.displacements[seen:]}
        seen = len(cluster.displacements)
        assert not any((job, by) in pairs for by, job in pairs)


@examples
@given(histories())
@example(RIVALS)
def test_without_quotas_no_two_jobs_ever_displace_each_other(history):
    *_, (cluster, _) = replay((None,) * 3, history)
    pairs = {(each.by, each.job) for each in cluster.displacements}
    assert not any((job, by) in pairs for by, job in pairs)


@settings(max_examples=25, deadline=None)
@given(st.sampled_from(STEADY_QUOTAS), histories(priorities=[0]), st.randoms())
def test_nothing_starves_at_equal_priority_though_small_jobs_keep_coming(quotas, history, draws):
    *_, (cluster, _) = replay(quotas, [*history, ("submit", "ada", 32, 0, "fixed")])
    # A job that can only borrow waits for as long as jobs within their quotas leave it no room.
    all_borrow = quotas == (0, 0, 0)
    early = {
        job.id
        for job in cluster.jobs.values()
        if could_be_covered(cluster, job) or (all_borrow and not job.is_script)
    }
    started = {}
    for round in range(300):
        if not early & cluster.jobs.keys():
            return
        for user in USERS:
            if sum(job.owner == user and job.id not in early for job in cluster.waiting) < 2:
                cluster.submit(user, spec_of(draws.choice((1, 4, 8))), FOR_EVER)
        settle(cluster)
        # One job ends at a time, so the cluster never empties by itself.
        started |= {job.id: round for job in cluster.holders if job.id not in started}
        cluster.finish_now(min(cluster.holders, key=lambda job: started[job.id]).id)
        cluster.now += 6 * HOUR
    raise AssertionError(f"{early & cluster.jobs.keys()} never ended")
