"""One reward process, as its scorer sees it."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from typing import Any

from meshwright.launch.child import PYTHON, kill_group
from meshwright.launch.process import describe_exit
from meshwright.rewards.calls import SHOW_STACK, Fault

# Its input ends when the worker does, however that happens. It then kills its process group.
_GUARD = ("/bin/sh", "-c", "trap '' TERM INT HUP; read _; kill -s KILL 0")
_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
_LAST_WORDS_SECONDS = 1.0


class RewardProcess:
    """Takes one request at a time. It is in a process group with its guard and with all that it starts."""

    def __init__(self) -> None:
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*PYTHON, "meshwright.rewards", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                # With a fixed seed, a set of texts has the same order after a restart.
                env={"PYTHONHASHSEED": "0", **os.environ, **_NO_ACCELERATOR},
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )
        self._seconds = self._deadline = 0.0
        self.imported = 0
        """How many of the functions it has imported."""
        self._send(sys.path)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Any, seconds: float) -> None:
        self._send(request)
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def is_done(self) -> bool:
        """Whether it has replied, ended or run out of time. A child may hold its connection open."""
        return self.connection.poll() or not self.is_alive or time.monotonic() > self._deadline

    def reply(self) -> Any:
        """The reply, or a `Fault` if none will come. For use once it `is_done`."""
        if self.connection.poll():
            with contextlib.suppress(EOFError, OSError):
                return self.connection.recv()
            self._wait()
        if not self.is_alive:
            return Fault("ended its process", f"The process {describe_exit(self._process.returncode)}")
        self._process.send_signal(SHOW_STACK)
        self._wait()
        advice = "The log shows where it was. If it needs longer, raise objective.reward_timeout_seconds"
        return Fault(f"took over {self._seconds:g} s", advice)

    def close(self) -> None:
        kill_group(self._guard.pid)
        self._process.kill()  # It may have left the group.
        self._process.wait()
        self._guard.communicate()
        self.connection.close()

    def _send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # Then `reply` says how it ended.
            self.connection.send(message)

    def _wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LAST_WORDS_SECONDS)
