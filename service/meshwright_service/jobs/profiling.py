"""Which worker a profile is of, and for how long."""

from collections.abc import AsyncIterator

from meshwright.launch.profiles import ProfileError
from meshwright.spec import InputError
from meshwright_service.cluster import Cluster
from meshwright_service.jobs.errors import Conflict
from meshwright_service.store import Job, Reports, State

LONGEST_SECONDS = 60
_SHORTEST_DEFAULT_SECONDS = 2
_STEPS = 3


def check_request(job: Job, rank: int, seconds: float) -> None:
    if not 0 <= seconds <= LONGEST_SECONDS:
        raise InputError(f"seconds: expected up to {LONGEST_SECONDS}, got {seconds:g}.")
    if job.state is not State.RUNNING or job.gang is None:
        raise Conflict(f"Job {job.id} is {job.state}. Only a running job can be profiled.")
    if not 0 <= rank < len(job.ranks):
        raise InputError(f"rank: job {job.id} has ranks 0 to {len(job.ranks) - 1}, and no rank {rank}.")


async def profile(
    cluster: Cluster, reports: Reports, job: Job, rank: int, seconds: float
) -> AsyncIterator[bytes]:
    """0 `seconds` asks for the default."""
    assert job.gang is not None
    if not seconds:
        paces = await reports.read(lambda snapshot: snapshot.paces(job.id))
        steps = _STEPS * max((pace.step_seconds for pace in paces), default=0)
        seconds = min(max(steps, _SHORTEST_DEFAULT_SECONDS), LONGEST_SECONDS)
    try:
        async for piece in cluster.profile(job.gang, rank, seconds):
            yield piece
    except ProfileError as error:
        raise Conflict(f"Rank {rank}: {error}") from None
