"""Where the dashboard does work whose cost a user controls, so that the event loop stays free.

Each kind of work has one thread, because more would only take the GIL from the loop more often.
The threads are separate, so a slow job file delays neither the pages nor the service's default executor.
"""

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

from meshwright_service.jobs import Jobs, Principal, UnknownJob
from meshwright_service.store import Job

_Result = TypeVar("_Result")
_RENDERING = concurrent.futures.ThreadPoolExecutor(1, "rendering")
_YAML = concurrent.futures.ThreadPoolExecutor(1, "yaml")


async def shown_job(jobs: Jobs, caller: Principal, job_id: str) -> Job:
    """Its spec is parsed, and its credentials are hidden, in the thread of the store's reports."""
    if (job := await jobs.read(caller, lambda snapshot: snapshot.job(job_id))) is None:
        raise UnknownJob(job_id)
    return job


async def in_rendering_thread(work: Callable[..., _Result], *arguments: object) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_RENDERING, work, *arguments)


async def in_yaml_thread(work: Callable[..., _Result], *arguments: object) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_YAML, work, *arguments)
