"""The Ray actor on each host. It outlives the service, and never imports JAX.

Its methods take and return plain types, and may be called twice, because a newer service may adopt it.
"""

import dataclasses
import functools
import os
import shutil
import tempfile
import threading
from pathlib import Path

import psutil
import ray

from meshwright.events import Event, Exited, Failed, FailureCode
from meshwright.launch import Assignment, WorkerProcess, free_port
from meshwright.launch.sources import Sources
from meshwright.spec import InputError
from meshwright_service.cluster.archive import unpack
from meshwright_service.cluster.environment import worker_environment
from meshwright_service.cluster.profiles import Profiles
from meshwright_service.cluster.scratch import node_folder, node_standbys
from meshwright_service.cluster.spool import Spool, Spooled

LEASE_SECONDS = 30.0
"""A spare leaves when it has heard from no service for this long."""


class Agent:
    def __init__(self, is_spare: bool = False) -> None:
        self._lock = threading.Lock()
        self._spool = Spool()
        self._profiles = Profiles()
        self._port: int | None = None
        self._worker: WorkerProcess | None = None
        self._code: str | None = None
        self._authors_code = ""
        self._held: list[str] = []
        self._used = False
        self._killed = False
        self._engaged = threading.Event()
        self._renewed = threading.Event()
        self._sources = Sources(psutil.Process().create_time()) if is_spare else None
        if is_spare:
            threading.Thread(target=self._leave_if_forgotten, daemon=True).start()

    def stand_by(self) -> None:
        """Renews a spare's lease, and keeps the standby for jobs with no environment of their own."""
        self._renewed.set()
        node_standbys().keep(worker_environment(os.environ, {}, {}))

    def coordinator(self) -> tuple[str, int]:
        """Where this host's worker will listen, if it is rank 0."""
        if not self._engaged.is_set() and self._sources and self._sources.have_changed():
            os._exit(0)  # Its code was upgraded while it waited. The service starts another agent.
        self._engaged.set()
        host = ray.util.get_node_ip_address()
        with self._lock:
            self._port = self._port or free_port(host)
            return host, self._port

    def start(
        self, assignment: str, variables: dict[str, str], secrets: dict[str, str], code: bytes
    ) -> int | None:
        """Starts the one worker that this agent ever has, and returns its process id."""
        with self._lock:
            if not self._used:
                self._used = True
                try:
                    self._start(Assignment.decode(assignment), variables, secrets, code)
                except (InputError, OSError) as error:
                    self._give_up(FailureCode.WORKER_ERROR, f"Cannot start a worker: {error}")
            return self._worker.pid if self._worker else None

    def read(self, start: int, stored: int, patience: float) -> list[Spooled]:
        return self._spool.read(start, stored, patience)

    def request_stop(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.request_stop()

    def hold(self, checkpoints: list[str]) -> None:
        with self._lock:
            self._held = checkpoints
            if self._worker:
                self._worker.hold(checkpoints)

    def profile(self, seconds: float) -> tuple[int, str]:
        """Takes a profile. Returns its number for `read_profile`, and an error message or an empty string."""
        return self._profiles.take(self._worker, seconds)

    def read_profile(self, number: int, offset: int) -> bytes | None:
        return self._profiles.read(number, offset)

    def kill(self) -> None:
        self._killed = True  # Before the lock, which `start` holds while it waits for a standby.
        with self._lock:
            if self._worker:
                self._worker.kill()
            elif not self._used:
                self._used = True
                self._report(Exited(0))

    def _leave_if_forgotten(self) -> None:
        while self._renewed.wait(LEASE_SECONDS) and not self._engaged.is_set():
            self._renewed.clear()
        if not self._engaged.is_set():
            os._exit(0)

    def _start(
        self, assignment: Assignment, variables: dict[str, str], secrets: dict[str, str], code: bytes
    ) -> None:
        asked = assignment.spec["environment"]
        if missing := [name for name in asked["secrets"] if name not in secrets]:
            message = (
                f"environment.secrets: {missing[0]} is no longer in the service's environment, or no longer "
                "granted to the job's owner. Resume the job once it is both."
            )
            self._give_up(FailureCode.BAD_INPUT, message)
            return
        if code:
            self._code = tempfile.mkdtemp(prefix="code-", dir=node_folder())
            self._authors_code = assignment.spec["code"]
            unpack(code, Path(self._code))
        environment = worker_environment(
            os.environ, assignment.spec, {**asked["variables"], **secrets, **variables}
        )
        assignment = dataclasses.replace(assignment, code=self._code)
        start = functools.partial(node_standbys().start, self._code, lambda: not self._killed)
        self._worker = WorkerProcess(assignment, self._report, environment, list(secrets), start)
        if self._held:
            self._worker.hold(self._held)

    def _give_up(self, code: FailureCode, message: str) -> None:
        self._report(Failed(code, message))
        self._report(Exited(1))

    def _report(self, event: Event) -> None:
        if self._code and isinstance(event, Failed):
            # Show the user's own paths, and not those of the unpacked copy.
            traceback = event.traceback.replace(self._code, self._authors_code)
            event = dataclasses.replace(event, traceback=traceback)
        if self._code and isinstance(event, Exited):
            shutil.rmtree(self._code, ignore_errors=True)
        self._spool.add(event, after_kill=self._killed)
