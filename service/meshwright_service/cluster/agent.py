"""The Ray actor on each host. It outlives the service, and never imports JAX.

Its methods take and return plain types, and may be called twice, because a newer service may adopt it.
"""

import os
import threading

import ray

from meshwright.events import Event, Exited, Failed, FailureCode
from meshwright.launch import Assignment, WorkerProcess, free_port
from meshwright.spec import InputError
from meshwright_service.cluster.environment import worker_environment
from meshwright_service.cluster.spool import Spool, Spooled


class Agent:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spool = Spool()
        self._port: int | None = None
        self._worker: WorkerProcess | None = None
        self._used = False
        self._killed = False

    def coordinator(self) -> tuple[str, int]:
        """Where this host's worker will listen, if it is rank 0."""
        host = ray.util.get_node_ip_address()
        with self._lock:
            self._port = self._port or free_port(host)
            return host, self._port

    def start(self, assignment: str, variables: dict[str, str]) -> int | None:
        """Starts the one worker that this agent ever has, and returns its process id."""
        with self._lock:
            if not self._used:
                self._used = True
                try:
                    environment = worker_environment(os.environ, variables)
                    self._worker = WorkerProcess(Assignment.decode(assignment), self._report, environment)
                except (InputError, OSError) as error:
                    self._report(Failed(FailureCode.WORKER_ERROR, f"Cannot start a worker: {error}"))
                    self._report(Exited(1))
            return self._worker.pid if self._worker else None

    def read(self, start: int, stored: int, patience: float) -> list[Spooled]:
        return self._spool.read(start, stored, patience)

    def request_stop(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.request_stop()

    def kill(self) -> None:
        with self._lock:
            self._killed = True
            if self._worker:
                self._worker.kill()
            elif not self._used:
                self._used = True
                self._report(Exited(0))

    def _report(self, event: Event) -> None:
        self._spool.add(event, after_kill=self._killed)
