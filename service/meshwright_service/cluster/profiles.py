"""Transfers a profile from its agent to the service in pieces, since they share no files."""

import os
import threading
from collections.abc import AsyncIterator
from typing import IO, Any

from ray.exceptions import RayError

from meshwright.launch import WorkerProcess
from meshwright.launch.profiles import ProfileError
from meshwright_service.cluster.scratch import node_folder

_PIECE_BYTES = 2**20


class Profiles:
    """The agent's end. It keeps the last profile until that has been read, or another is taken."""

    def __init__(self) -> None:
        self._busy = threading.Lock()
        self._count = 0
        self._kept: dict[int, IO[bytes]] = {}

    def take(self, worker: WorkerProcess | None, seconds: float) -> tuple[int, str]:
        if worker is None:
            return 0, "The worker has not started."
        if not self._busy.acquire(blocking=False):
            return 0, "The worker is being profiled already. Try again when that is done."
        try:
            self._count += 1
            self._kept = {self._count: worker.profile(seconds, node_folder())}
            return self._count, ""
        except ProfileError as error:
            return 0, str(error)
        except OSError as error:
            return 0, f"The worker's host cannot hold the profile: {error.strerror}."
        finally:
            self._busy.release()

    def read(self, number: int, offset: int) -> bytes | None:
        """The next piece of a profile. It is empty at the end, and None if the profile is no longer kept."""
        if (file := self._kept.get(number)) is None:
            return None
        file.flush()
        if not (piece := os.pread(file.fileno(), _PIECE_BYTES, offset)):
            self._kept.pop(number, file).close()
        return piece


async def fetch_profile(agent: Any, seconds: float) -> AsyncIterator[bytes]:
    if agent is None:
        raise ProfileError("The service is not in touch with the worker. Try again shortly.")
    try:
        number, problem = await agent.profile.remote(seconds)
        if problem:
            raise ProfileError(problem)
        offset = 0
        while piece := await agent.read_profile.remote(number, offset):
            offset += len(piece)
            yield piece
    except RayError:
        raise ProfileError("The worker ended before its profile was fetched.") from None
    if piece is None:
        raise ProfileError("A later profile of the same worker took this one's place.")
