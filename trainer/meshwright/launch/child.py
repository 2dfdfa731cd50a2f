"""A worker as the operating system sees it: how it starts, and how it is sure to end."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, Protocol

from meshwright.launch.assignment import EVENTS_DESCRIPTOR

# -P keeps a user's random.py or jax.py in the working directory from being imported.
PYTHON = (sys.executable, "-P", "-u", "-m")
_PR_SET_PDEATHSIG = 1


def with_huge_pages(environment: Mapping[str, str]) -> dict[str, str]:
    """Has glibc ask for huge pages, with which a step's memory is mapped many times sooner.

    glibc reads this only as a process starts. The user's own tunables come last, and so win.
    """
    tunables = filter(None, ["glibc.malloc.hugetlb=1", environment.get("GLIBC_TUNABLES")])
    return {**environment, "GLIBC_TUNABLES": ":".join(tunables)}


class Pipes(NamedTuple):
    """The file descriptors of the worker's ends of its pipes."""

    orders: int
    output: int
    events: int


class Child(Protocol):
    pid: int

    def kill(self) -> None: ...

    def wait(self) -> int:
        """The worker's exit status. By then, whatever it started in its process group is killed too."""


class FreshChild:
    """A new Python process."""

    def __init__(self, environment: dict[str, str], pipes: Pipes) -> None:
        started, self._status = Future[subprocess.Popen[bytes]](), Future[int]()
        # The parent-death signal fires when the starting thread ends, so this thread outlives the worker.
        threading.Thread(target=self._keep, args=[environment, pipes, started], daemon=True).start()
        self._process = started.result()
        self.pid = self._process.pid

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> int:
        return self._status.result()

    def _keep(
        self, environment: dict[str, str], pipes: Pipes, started: Future[subprocess.Popen[bytes]]
    ) -> None:
        try:
            process = subprocess.Popen(
                [*PYTHON, "meshwright.worker"],
                stdin=pipes.orders,
                stdout=pipes.output,
                stderr=subprocess.STDOUT,
                env={**with_huge_pages(environment), EVENTS_DESCRIPTOR: str(pipes.events)},
                pass_fds=[pipes.events],
                # Ctrl-C goes to the parent alone, which decides what it means.
                start_new_session=True,
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        status = process.wait()
        kill_group(process.pid)
        self._status.set_result(status)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def die_with_parent() -> None:
    """Has Linux kill this process when its parent ends.

    A worker also watches its pipe of orders, but cannot while it is frozen or another thread holds the GIL.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def process_state(pid: int) -> str:
    """The process's state in /proc, such as T if it is stopped. It is Z if the process has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()[0]
    except OSError:
        return "Z"
