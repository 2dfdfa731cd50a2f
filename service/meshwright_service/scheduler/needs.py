"""Which nodes must stay for the live jobs, and which more they could use."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from meshwright.hardware import Platform
from meshwright_service.cluster import Capacity, Need, Node, Wish
from meshwright_service.scheduler.line import Line
from meshwright_service.scheduler.placement import Demand, usable
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.scheduler.shares import Shares
from meshwright_service.store import Job, State

# Each host is a request to the autoscaler, so they are bounded.
_MOST_JOBS = 1000
_MOST_HOSTS = 2**15


def needs_of(jobs: Sequence[Job], capacity: Capacity, shares: Shares, now: float) -> list[Need]:
    """In the order in which the queue gives out hosts. `jobs` are oldest first.

    Ray's other users and running scripts come before all, since no job can take their hosts.
    No node is asked for that a job would only borrow.
    """
    if not capacity.can_grow:
        return []
    line = Line([job for job in jobs if job.state is not State.STOPPING], shares, now)
    first = {*itertools.islice(line.in_order(), _MOST_JOBS), *line.holders}
    places = sorted(first, key=lambda place: (place.seniority[0], line.present_standing(place)))
    busy = {rank.node for place in line.holders for rank in place.job.ranks}
    nodes = [node for node in capacity.nodes if not node.draining]
    idle = [node for node in nodes if node.id not in busy]
    shunned = {node.id for node in idle if node.avoided}
    closed_to_scripts: set[Platform] = set()
    needs, room = [], _MOST_HOSTS
    for place in places:
        with contextlib.suppress(Exception):  # The queue meets it too, and fails the job.
            job, within = place.job, line.sizes_within(place)
            held = len(job.ranks)
            sizes = [
                size
                for size in reversed(place.sizes)
                if size.hosts == held or (held < size.hosts <= room and size in within)
            ]
            if not sizes or (job.is_script and not held and sizes[0].platform in closed_to_scripts):
                continue
            kept = {rank.node for rank in job.ranks}
            if not held:
                allowed = {node.id for node in usable(sizes[0], nodes)}
                shunned -= {n.id for n in idle if n.avoided and n.id in allowed and sizes[0].accepts(n)}
                if job.id not in capacity.refused:
                    kept = _set_aside(job, sizes[-1], [node for node in idle if node.id in allowed])
                    idle = [node for node in idle if node.id not in kept]
                elif job.state is State.RESTARTING or job.reason_code != Reason.CLUSTER_TOO_SMALL:
                    # The queue starts no script behind this job, so a node for one would stand idle.
                    closed_to_scripts.add(sizes[0].platform)
            needs.append(Need(job.id, tuple(sizes), held, frozenset(kept)))
            room -= sizes[-1].hosts
    # An avoided node that no job would take counts as full, or the autoscaler would add none in its place.
    nodes = [dataclasses.replace(n, free_cpus=0, free_chips=0) if n.id in shunned else n for n in nodes]
    return [*_other_users(nodes), *needs]


def _set_aside(job: Job, size: Demand, idle: Sequence[Node]) -> set[str]:
    """The `idle` nodes that a waiting job would start on: first those of its last attempt."""
    last, taken, missing = collections.Counter(job.recovery.last_nodes), set(), size.hosts
    for node in sorted(idle, key=lambda node: (node.avoided, node.id not in last, node.chips > 0)):
        if missing > 0 and (hosts := _room(node, size)):
            taken.add(node.id)
            missing -= last[node.id] or hosts
    return taken


def _room(node: Node, size: Demand) -> int:
    """How many of the job's hosts the node has free."""
    if not size.accepts(node):
        return 0
    if size.platform == "tpu":
        return int(node.topology == size.topology and node.free_chips == node.chips)
    return node.free_cpus if size.platform == "cpu" else node.free_chips // size.devices_per_host


def _other_users(nodes: Sequence[Node]) -> Iterator[Need]:
    """Their CPUs and GPUs. The autoscaler compares a request with all that nodes have, free or not."""
    for node in nodes:
        if cpus := node.cpus - node.free_cpus:
            yield Need(f"CPUs of {node.id}", (Wish("cpu", cpus, 1),), held=cpus)
        if (gpus := node.chips - node.free_chips) and Demand("gpu", 1, gpus).accepts(node):
            yield Need(f"GPUs of {node.id}", (Wish(node.accelerator, 1, gpus),), held=1)
