"""Starting the service again in the same process, since a process can join Ray only once."""

import contextlib
import dataclasses
import json
import os
import socket
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn, Self

_VARIABLE = "MESHWRIGHT_RESTART"
_LONGEST_PAUSE_SECONDS = 30
_PROBE_SECONDS = 1


@dataclass(frozen=True)
class Restart:
    """The state that the service passes to itself across a restart."""

    port: int
    dashboard_port: int
    lock: int
    """The open file that locks the home, so that no other service takes it in between."""
    failures: int
    """How many runs of the service in a row ended soon after they began."""

    @classmethod
    def inherited(cls) -> Self | None:
        """None at the first start."""
        text = os.environ.pop(_VARIABLE, None)
        return cls(**json.loads(text)) if text else None

    def execute(self, environment: Mapping[str, str]) -> NoReturn:
        """Re-executes this process. Leaving a dead Ray may hang, and the store survives any sudden end."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        # Ray's C++ opens files that would stay open. An embedded Ray ends when its pipe closes.
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                os.set_inheritable(number, number <= 2 or number == self.lock)
        state = {_VARIABLE: json.dumps(dataclasses.asdict(self))}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**environment, **state})

    def wait(self, ray_address: str | None, interrupted: threading.Event) -> None:
        """Backs off, and then waits until an external head listens again."""
        interrupted.wait(min(2**self.failures - 1, _LONGEST_PAUSE_SECONDS))
        while ray_address not in (None, "auto") and not _listens(str(ray_address)):
            if interrupted.wait(_PROBE_SECONDS):
                break
        # The parent of an embedded Ray that was lost is still this process's child.
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), 5 * _PROBE_SECONDS).close()
    except OSError:
        return False
    return True
