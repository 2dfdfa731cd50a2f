"""Chip-hours and goodput, by user and by tag."""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from meshwright_service.store import Holding

USUAL_DAYS = 30


@dataclass(frozen=True)
class Share:
    name: str
    """A user or a tag. It is empty for the jobs that have no tag."""
    jobs: int
    chip_hours: float
    goodput: float | None
    """The part of its chip-hours that went into steps which were kept. Scripts are left out."""
    by_accelerator: dict[str, float]


@dataclass(frozen=True)
class Usage:
    since: float
    users: list[Share]
    tags: list[Share]
    """A job counts in full under each of its tags."""


def usage_of(holdings: Sequence[Holding], since: float, now: float) -> Usage:
    def shares(names_of: Callable[[Holding], Iterable[str]]) -> list[Share]:
        groups = collections.defaultdict(list)
        for holding in holdings:
            for name in names_of(holding):
                groups[name].append(holding)
        found = (_share(name, group, since, now) for name, group in groups.items())
        return sorted(found, key=lambda share: (-share.chip_hours, share.name))

    return Usage(since, shares(lambda holding: [holding.owner]), shares(lambda holding: holding.tags or [""]))


def _share(name: str, holdings: Sequence[Holding], since: float, now: float) -> Share:
    hours: dict[str, float] = collections.defaultdict(float)
    kept = training = 0.0
    for holding in holdings:
        ended = now if holding.ended is None else holding.ended
        spent = holding.chips * max(ended - max(holding.began, since), 0) / 3600
        hours[holding.accelerator] += spent
        if holding.kept_seconds is not None and spent:
            kept += spent * min(holding.kept_seconds / (ended - holding.began), 1)
            training += spent
    jobs = len({holding.job for holding in holdings})
    return Share(name, jobs, sum(hours.values()), kept / training if training else None, dict(hours))
