"""The Ray actor on each host. It outlives the service, and never imports JAX.

Its methods take and return plain types, and may be called twice, because a newer service may adopt it.
"""

import os
import threading

import psutil
import ray

from meshwright.launch.sources import Sources
from meshwright_service.cluster.environment import worker_environment
from meshwright_service.cluster.scratch import node_standbys
from meshwright_service.cluster.shift import Shift
from meshwright_service.cluster.spool import Spooled

LEASE_SECONDS = 30.0
"""A spare leaves when it has heard from no service for this long."""


class Agent:
    def __init__(self, is_spare: bool = False) -> None:
        self._shift = Shift()
        self._engaged = threading.Event()
        self._renewed = threading.Event()
        self._sources = Sources(psutil.Process().create_time()) if is_spare else None
        if is_spare:
            threading.Thread(target=self._leave_if_forgotten, daemon=True).start()

    def stand_by(self) -> None:
        """Renews a spare's lease, and keeps the standby for jobs with no environment of their own."""
        self._renewed.set()
        node_standbys().keep(worker_environment(os.environ, {}, {}))

    def become_spare(self) -> None:
        """Forgets a gang whose worker has exited. No call for that gang may still be on its way."""
        self._shift = Shift()
        self._renewed.set()
        self._engaged.clear()

    def coordinator(self) -> tuple[str, int]:
        """Where this host's worker will listen, if it is rank 0."""
        if not self._engaged.is_set() and self._sources and self._sources.have_changed():
            os._exit(0)  # Its code was upgraded while it waited. The service starts another agent.
        self._engaged.set()
        host = ray.util.get_node_ip_address()
        return host, self._shift.port(host)

    def start(
        self, assignment: str, variables: dict[str, str], secrets: dict[str, str], code: bytes
    ) -> int | None:
        """Starts the gang's one worker on this host, and returns its process id."""
        return self._shift.start(assignment, variables, secrets, code)

    def read(self, start: int, stored: int, patience: float) -> list[Spooled]:
        return self._shift.spool.read(start, stored, patience)

    def request_stop(self) -> None:
        self._shift.request_stop()

    def hold(self, checkpoints: list[str]) -> None:
        self._shift.hold(checkpoints)

    def profile(self, seconds: float) -> tuple[int, str]:
        """Takes a profile. Returns its number for `read_profile`, and an error message or an empty string."""
        return self._shift.profile(seconds)

    def read_profile(self, number: int, offset: int) -> bytes | None:
        return self._shift.profiles.read(number, offset)

    def kill(self) -> None:
        self._shift.kill()

    def _leave_if_forgotten(self) -> None:
        while self._renewed.wait(LEASE_SECONDS) or self._engaged.is_set():
            self._renewed.clear()
        os._exit(0)
