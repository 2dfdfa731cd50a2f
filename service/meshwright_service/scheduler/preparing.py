"""Starts the gangs that prepare jobs. They hold no hosts, so they stand in no line for those."""

import collections
from collections.abc import Collection, Sequence

from meshwright.events import Notice
from meshwright_service.cluster import Node
from meshwright_service.scheduler.changes import Changes
from meshwright_service.scheduler.ending import alone
from meshwright_service.scheduler.life_cycle import ask_to_leave, give_gang
from meshwright_service.scheduler.placement import Demand, preparing_rank
from meshwright_service.scheduler.reasons import Reason
from meshwright_service.scheduler.siblings import Siblings
from meshwright_service.store import Rank, State, Update

MOST_PREPARING = 4
BYTES_FOR_A_NODE = 2**28
"""A node that helps to tokenize must have this much to do, to be worth starting."""

# Helpers come by a restart, which loses the parts that are under way.
_RECRUITING_SECONDS = 15.0


def start_preparing(changes: Changes, nodes: Sequence[Node]) -> None:
    jobs = changes.jobs()
    preparing = [changes[age] for age, job in enumerate(jobs) if job.state is State.PREPARING]
    if not (preparing and nodes):
        return
    busy = {rank.node for job in jobs if job.gang for rank in job.ranks}
    siblings = Siblings(jobs)
    preparing = [update for update in preparing if update.job.gang or not siblings.must_wait(update.job)]
    # Jobs that install packages take turns among themselves, so that slow installs hold up no other job.
    for installs in (False, True):
        _start(
            [update for update in preparing if update.job.installs_packages == installs],
            nodes,
            busy,
            siblings,
        )


def _start(
    preparing: Sequence[Update], nodes: Sequence[Node], busy: Collection[str], siblings: Siblings
) -> None:
    for update in (update for update in preparing if update.job.gang and len(update.job.gang.ranks) == 1):
        with alone(update):
            is_early = update.now - update.job.recovery.tokenizing_since < _RECRUITING_SECONDS
            if is_early and len(_ranks(update, nodes, busy)) > 1:
                ask_to_leave(update, Reason.GROWING, "More nodes can help to tokenize.")
    under_way = collections.Counter(update.job.owner for update in preparing if update.job.gang)
    waiting = [
        u for u in preparing if not (u.job.gang or u.job.state.ended or u.now < u.job.recovery.not_before)
    ]
    while waiting and under_way.total() < MOST_PREPARING:
        # The owner with the fewest under way goes first, so that a sweep holds up no one else.
        first = min(
            range(len(waiting)), key=lambda n: (under_way[waiting[n].job.owner], -waiting[n].job.priority)
        )
        update = waiting.pop(first)
        under_way[update.job.owner] += 1
        with alone(update):
            give_gang(update, "prepare", _ranks(update, nodes, busy))
            siblings.lend_plan(update)
        if update.job.gang and update.job.installs_packages:
            update.add(Notice("Installing environment.pip. The first time on a node can take minutes."))


def _ranks(update: Update, nodes: Sequence[Node], busy: Collection[str]) -> tuple[Rank, ...]:
    """The lead, and for a large corpus also nodes on which nothing trains."""
    lead = preparing_rank(Demand.of(update.job.spec), nodes)
    workers = [node for node in nodes if (node.cpus or node.chips) and node.id != lead.node]
    idle = [node for node in workers if not (node.draining or node.avoided or node.id in busy)]
    wanted = update.job.recovery.bytes_to_tokenize // BYTES_FOR_A_NODE
    return lead, *(Rank(node.id, node.host) for node in idle[: max(wanted - 1, 0)])
