"""Users' quotas, and which of their jobs those cover."""

import bisect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from meshwright_service.store import FIRST_ADMIN, RecentUse, Store

Seniority = tuple[bool, int, int]
"""The order in which a quota covers jobs: running scripts, then higher priorities, then older jobs."""


@dataclass(frozen=True)
class Shares:
    quotas: Mapping[str, int | None] = field(default_factory=lambda: {FIRST_ADMIN: None})
    """By user. None is no limit."""
    use: Mapping[tuple[str, bool], RecentUse] = field(default_factory=dict)
    """Of the attempts that have ended, by their owner and by whether they were on `cpu` hosts."""

    @classmethod
    def of(cls, store: Store) -> "Shares":
        return cls({user.name: user.quota for user in store.users.by_name.values()}, store.recent_use())

    def quota_of(self, owner: str) -> float:
        """The jobs of a user who was removed can only borrow."""
        return math.inf if (quota := self.quotas.get(owner, 0)) is None else quota


class Claim(NamedTuple):
    """What a job holds or has been promised."""

    seniority: Seniority
    chips: tuple[int, ...]
    """Its present size, and then the smaller ones that it could run at."""


class Quota:
    """One user's. Each claim in turn takes its largest size that still fits, and borrows the rest."""

    def __init__(self, limit: float, claims: Iterable[Claim] = ()) -> None:
        self.limit = limit
        self._claims = [] if limit == math.inf else sorted(claims)
        self._order = [claim.seniority for claim in self._claims]
        self._left = [limit]
        for claim in self._claims:
            left = self._left[-1]
            self._left.append(left - next((chips for chips in claim.chips if chips <= left), 0))

    def room_for(self, seniority: Seniority) -> float:
        """The chips that a job may have without borrowing. Less senior jobs do not count against it."""
        return self._left[bisect.bisect_left(self._order, seniority)]

    def plus(self, claim: Claim) -> "Quota":
        """It takes the place of the job's earlier claim, if there is one."""
        return Quota(
            self.limit, [*(each for each in self._claims if each.seniority != claim.seniority), claim]
        )
