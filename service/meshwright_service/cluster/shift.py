"""An agent's work for one gang: its worker, and that worker's events, code and profiles."""

import dataclasses
import functools
import os
import shutil
import tempfile
import threading
from pathlib import Path

from meshwright.events import Event, Exited, Failed, FailureCode
from meshwright.launch import Assignment, WorkerProcess, free_port
from meshwright.spec import InputError
from meshwright_service.cluster.archive import unpack
from meshwright_service.cluster.environment import worker_environment
from meshwright_service.cluster.profiles import Profiles
from meshwright_service.cluster.scratch import node_folder, node_standbys
from meshwright_service.cluster.spool import Spool


class Shift:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.spool = Spool()
        self.profiles = Profiles()
        self._port: int | None = None
        self._worker: WorkerProcess | None = None
        self._code: str | None = None
        self._authors_code = ""
        self._held: list[str] = []
        self._used = False
        self._killed = False

    def port(self, host: str) -> int:
        with self._lock:
            self._port = self._port or free_port(host)
            return self._port

    def start(
        self, assignment: str, variables: dict[str, str], secrets: dict[str, str], code: bytes
    ) -> int | None:
        """Starts the worker, unless that has been done, and returns its process id."""
        with self._lock:
            if not self._used:
                self._used = True
                try:
                    self._start(Assignment.decode(assignment), variables, secrets, code)
                except (InputError, OSError) as error:
                    self._give_up(FailureCode.WORKER_ERROR, f"Cannot start a worker: {error}")
            return self._worker.pid if self._worker else None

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
        return self.profiles.take(self._worker, seconds)

    def kill(self) -> None:
        self._killed = True  # Before the lock, which `start` holds while it waits for a standby.
        with self._lock:
            if self._worker:
                self._worker.kill()
            elif not self._used:
                self._used = True
                self._report(Exited(0))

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
        self.spool.add(event, after_kill=self._killed)
