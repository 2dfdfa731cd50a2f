"""Starts workers from a standby: a process that has imported JAX, and forks a worker for each request.

There is one for each environment on a host. `meshwright.worker.standby` is its other end.
"""

import contextlib
import fcntl
import hashlib
import json
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from meshwright.hardware.pool import POOL_VARIABLES
from meshwright.launch.assignment import NODE_VARIABLE
from meshwright.launch.child import (
    PYTHON,
    Child,
    FreshChild,
    Pipes,
    kill_group,
    process_state,
    with_huge_pages,
)

READY = b"ready"
LONGEST_MESSAGE = 2**17
IDLE_SECONDS = 30.0
"""A standby exits after this long with no worker and no call to `keep`."""

# Variables set after the fork. They differ between workers, and are first read when the devices are opened.
_LATE = (
    *POOL_VARIABLES,
    "CUDA_VISIBLE_DEVICES",
    "TPU_VISIBLE_CHIPS",
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_HOST_BOUNDS",
    "MEGASCALE_",
    "MESHWRIGHT_GANG",
    NODE_VARIABLE,
    "NCCL_DEBUG",
    "RAY_",
    "AWS_",
    "GOOGLE_",
)
_IMPORT_SECONDS = 180.0
_TICK_SECONDS = 0.1


class Standbys:
    """The standbys in `folder`, which only this user may open. They end with the process `lifeline`."""

    def __init__(self, folder: Path, lifeline: int) -> None:
        self._folder, self._lifeline = folder, lifeline

    def keep(self, environment: Mapping[str, str]) -> None:
        """Starts this environment's standby, or keeps it alive. It does not wait for the imports."""
        if sys.platform == "linux":
            self._ensure(_early(environment))

    def start(
        self, code: str | None, is_wanted: Callable[[], bool], environment: dict[str, str], pipes: Pipes
    ) -> Child:
        """Forks a worker for the folder `code`. If no standby can, it starts a new process.

        It waits for a standby that is still importing, which takes no longer than importing itself.
        """
        if sys.platform == "linux":
            early = _early(environment)
            late = {name: value for name, value in environment.items() if name not in early}
            with contextlib.suppress(OSError):
                request = json.dumps({"variables": late, "modules": _modules_in(code)}).encode()
                if len(request) <= LONGEST_MESSAGE and (connection := self._connect(early, is_wanted)):
                    return _ForkedChild(connection, request, pipes)
        return FreshChild(environment, pipes)

    def _connect(self, early: dict[str, str], is_wanted: Callable[[], bool]) -> socket.socket | None:
        """Replaces a stale or frozen standby. None if the new one ends too, so a new process can show why."""
        deadline, is_ours = time.monotonic() + _IMPORT_SECONDS, False

        def may_wait() -> bool:
            return is_wanted() and time.monotonic() < deadline

        while not is_ours and may_wait():
            is_ours = self._ensure(early)
            with contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError, FileNotFoundError):
                connection = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                with self._address(early) as address:
                    connection.connect(address)
                while not multiprocessing.connection.wait([connection], _TICK_SECONDS):
                    if not may_wait():
                        return None
                    self._end_if_frozen(early)
                if connection.recv(LONGEST_MESSAGE) == READY:
                    stack.pop_all()
                    return connection
            time.sleep(_TICK_SECONDS)
        return None

    def _ensure(self, early: dict[str, str]) -> bool:
        """Starts a standby and returns True, unless one holds the lock file, which also has its pid."""
        with self._lock_file(early).open("a") as lock:
            os.utime(lock.fileno())
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            lock.truncate(0)
            # It listens from now on, so that others can wait in line while the standby imports.
            with (
                socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
                self._address(early) as address,
            ):
                Path(address).unlink(missing_ok=True)
                listener.bind(address)
                listener.listen(socket.SOMAXCONN)
                descriptors = listener.fileno(), lock.fileno()
                subprocess.run(
                    [*PYTHON, "meshwright.worker.standby", *map(str, (*descriptors, self._lifeline))],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=with_huge_pages(early),
                    pass_fds=descriptors,
                    start_new_session=True,
                )
        return True

    def _end_if_frozen(self, early: dict[str, str]) -> None:
        pid = self._lock_file(early).read_text()
        if pid.isdecimal() and process_state(int(pid)) == "T":
            os.kill(int(pid), signal.SIGKILL)

    def _lock_file(self, early: dict[str, str]) -> Path:
        identity = json.dumps([sys.executable, os.getcwd(), self._lifeline, sorted(early.items())])
        return self._folder / f"standby-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"

    @contextlib.contextmanager
    def _address(self, early: dict[str, str]) -> Iterator[str]:
        """A socket's path may have 107 characters, and the folder's own may have more."""
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{folder}/{self._lock_file(early).name}.socket"
        finally:
            os.close(folder)


class _ForkedChild:
    """A forked worker. Its parent sends its pid and exit status, and kills it if the connection closes."""

    def __init__(self, connection: socket.socket, request: bytes, pipes: Pipes) -> None:
        self._connection, self._has_ended = connection, False
        try:
            socket.send_fds(connection, [request], pipes)
            if not (answer := connection.recv(LONGEST_MESSAGE)):
                raise ConnectionRefusedError("The standby has declined.")
        except OSError:
            connection.close()
            raise
        self.pid = int(answer)

    def kill(self) -> None:
        if not self._has_ended:
            kill_group(self.pid)

    def wait(self) -> int:
        status = b""
        with self._connection, contextlib.suppress(ConnectionError):
            status = self._connection.recv(LONGEST_MESSAGE)
        if not status:  # Its parent was killed.
            self.kill()
        self._has_ended = True
        return int(status or -signal.SIGKILL)


def _early(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that an import might read, which the standby must therefore start with."""
    return {name: value for name, value in environment.items() if not name.startswith(_LATE)}


def _modules_in(code: str | None) -> list[str]:
    entries = Path(code).iterdir() if code else ()
    return [
        entry.name.partition(".")[0]
        for entry in entries
        if entry.suffix in (".py", ".pyc", ".so") or (entry / "__init__.py").exists()
    ]
