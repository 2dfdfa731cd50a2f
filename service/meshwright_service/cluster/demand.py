"""Finds how much of what jobs need to ask the autoscaler for.

Ray keeps one request for the whole cluster. Its autoscaler (v2) starts no node at all if it cannot meet all
of that, and does not say which part is too much. So one job that is too large, or a queue that is longer
than the cluster's maximum, would stop every job from getting nodes.
"""

import collections
from collections.abc import Collection, Sequence
from typing import NamedTuple

from meshwright_service.cluster.interface import Need, Wish

REFUSAL_SECONDS = 120.0
"""After this long a refused request is tried again, since the autoscaler's limits may have been raised."""

Hosts = collections.Counter[tuple[str, str | None, int]]
"""A count of hosts for each `(accelerator, topology, devices per host)`."""


class _Step(NamedTuple):
    """A request that gives `need` this `size`, on top of what earlier steps give the jobs ahead of it."""

    need: Need
    size: Wish
    total: Hosts

    @property
    def is_lacking(self) -> bool:
        return self.size.hosts > self.need.held


class DemandSearch:
    """Asks for everything first. After a refusal it bisects, and leaves out the jobs that do not fit."""

    def __init__(self) -> None:
        self._asked, self._granted = Hosts(), Hosts()
        self._refusals: list[tuple[Hosts, float]] = []
        self.refused: frozenset[str] = frozenset()
        """The jobs whose least size the autoscaler has refused, and not granted since."""

    def request(self, needs: Sequence[Need], now: float) -> tuple[Wish, ...]:
        """What to show the autoscaler next. `needs` are in the order in which they get hosts."""
        self._refusals = [(hosts, then) for hosts, then in self._refusals if now - then < REFUSAL_SECONDS]
        steps = self._steps(needs)
        first_lacking = next((index for index, step in enumerate(steps) if step.is_lacking), len(steps))
        known = first_lacking + sum(step.total <= self._granted for step in steps[first_lacking:])
        doubtful = self.refused - {step.need.job for step in steps[:known]}
        included = {step.need.job for step in steps}
        self.refused = frozenset(n.job for n in needs if n.job in doubtful or n.job not in included)
        if self._refusals:
            del steps[(known + len(steps)) // 2 + 1 :]
        self._asked = steps[-1].total if steps else Hosts()
        return _of_lacking_kinds({step.need.job: step for step in steps}.values())

    def note_answer(self, is_granted: bool, now: float) -> None:
        """The autoscaler's answer to the last request."""
        is_known_to_fit = self._asked <= self._granted
        if not is_granted:
            self._refusals.append((self._asked, now))
            self._granted = Hosts() if is_known_to_fit else self._granted
        elif not is_known_to_fit:
            self._granted = self._asked

    def _steps(self, needs: Sequence[Need]) -> list[_Step]:
        """Ever larger requests, of which none contains one that was refused."""
        steps: list[_Step] = []
        for need in needs:
            ahead = steps[-1].total if steps else Hosts()
            for size in need.sizes:
                total = ahead + Hosts({(size.accelerator, size.topology, size.devices_per_host): size.hosts})
                if any(refused <= total for refused, _ in self._refusals):
                    break
                steps.append(_Step(need, size, total))
        return steps


def _of_lacking_kinds(steps: Collection[_Step]) -> tuple[Wish, ...]:
    """The hosts to request. Those that jobs already hold are included only if a job lacks that kind.

    The autoscaler keeps whichever nodes could hold the request, and may choose idle ones for running jobs.
    """
    has_any_gpu = any(step.size.accelerator == "gpu" for step in steps)

    def kind(size: Wish) -> tuple[str, str | None]:
        is_gpu = size.accelerator != "cpu" and not size.topology
        return "gpu" if is_gpu and has_any_gpu else size.accelerator, size.topology

    lacking = {kind(step.size) for step in steps if step.is_lacking}
    return tuple(step.size for step in steps if kind(step.size) in lacking)
