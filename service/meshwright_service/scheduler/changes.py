"""What one pass does to the live jobs."""

from collections.abc import Sequence

from meshwright_service.store import Job, Update


class Changes:
    """A job's update is made when it is first asked for, since most of a long queue needs none."""

    def __init__(self, jobs: Sequence[Job], now: float) -> None:
        """`jobs` are oldest first, and a job's index among them is called its age."""
        self._before, self.now = jobs, now
        self._updates: dict[int, Update] = {}

    def __getitem__(self, age: int) -> Update:
        if age not in self._updates:
            self._updates[age] = Update(self._before[age], self.now)
        return self._updates[age]

    def jobs(self) -> list[Job]:
        """All of them, as they are by now."""
        jobs = list(self._before)
        for age, update in self._updates.items():
            jobs[age] = update.job
        return jobs

    def made(self) -> list[Update]:
        """The updates that change something, oldest job first."""
        pairs = ((self._before[age], self._updates[age]) for age in sorted(self._updates))
        return [
            update for job, update in pairs if update.entries or (update.job is not job and update.job != job)
        ]
