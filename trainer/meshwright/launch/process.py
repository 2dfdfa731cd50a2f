"""One worker process, as its parent sees it."""

import contextlib
import io
import json
import os
import re
import signal
import socket
import threading
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import IO

from meshwright.events import Event, Exited, Failed, Output, Report, decode
from meshwright.events.texts import LONGEST_LINE, clip
from meshwright.hardware.pool import POOL_VARIABLES, pool_setting
from meshwright.launch.assignment import Assignment
from meshwright.launch.child import Child, FreshChild, Pipes
from meshwright.launch.profiles import take_profile
from meshwright.launch.redaction import SHORTEST_PIECE, Redactor

_LONGEST_MESSAGE = 1_800
_LONGEST_TRACEBACK = 16_000
_TERMINAL_CODES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[ -/]*[0-~])")
# Printed for each device and each group of CPU devices, with no way to turn it off.
_GLOO_GREETING = re.compile(r"\[Gloo\] Rank|connected peer ranks")


class WorkerProcess:
    """Starts a worker, and passes its events and printed lines to `report`, from other threads.

    The last event is always `Exited`. The worker ends when this process does, however that happens.
    """

    def __init__(
        self,
        assignment: Assignment,
        report: Report,
        environment: Mapping[str, str] | None = None,
        secrets: Collection[str] = (),
        start: Callable[[dict[str, str], Pipes], Child] = FreshChild,
    ) -> None:
        """`environment` is the worker's whole environment. By default it is this process's.

        The values of the variables that `secrets` names are taken out of all that is reported.
        """
        environment = environment or os.environ
        self._report = report
        self._redactor = Redactor.of_job(assignment.spec, environment, secrets)
        self._input_lock = threading.Lock()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._orders, orders = _open_pipe("wb", ours, theirs)
            self._output, output = _open_pipe("rb", ours, theirs)
            self._events, events = _open_pipe("rb", ours, theirs)
            self._child = start(_with_pool(environment, assignment), Pipes(orders, output, events))
            ours.pop_all()
        self.pid = self._child.pid
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()
        self._send(assignment.encode())

    def request_stop(self) -> None:
        """Asks the whole group to save at one step and leave. It is enough to ask one rank."""
        self._send("stop")

    def hold(self, checkpoints: Collection[str]) -> None:
        """Tells the worker not to delete these checkpoints. It replaces any earlier list."""
        self._send(f"hold {json.dumps(list(checkpoints))}")

    def profile(self, seconds: float, scratch: Path) -> IO[bytes]:
        """A ZIP file of the worker's next `seconds`, as JAX's profiler sees them."""
        return take_profile(
            lambda folder: self._send(f"profile {json.dumps([folder, seconds])}"),
            lambda: not self._follower.is_alive(),
            seconds,
            scratch,
        )

    def kill(self) -> None:
        """Ends the worker at once, and returns when `Exited` has been reported. Not for use in `report`."""
        self._child.kill()
        self._follower.join()

    def _send(self, line: str) -> None:
        # A worker that has ended needs no orders, and its `Exited` says so.
        with self._input_lock, contextlib.suppress(BrokenPipeError, ValueError):
            self._orders.write(line.encode() + b"\n")
            self._orders.flush()

    def _follow(self) -> None:
        readers = [
            threading.Thread(target=f, daemon=True) for f in (self._follow_events, self._follow_output)
        ]
        for reader in readers:
            reader.start()
        status = self._child.wait()
        for reader in readers:
            reader.join(timeout=5)  # A process that has left the worker's group may keep a pipe open.
        with self._input_lock, contextlib.suppress(BrokenPipeError):
            self._orders.close()
        self._report(Exited(status))

    def _follow_events(self) -> None:
        with self._events as lines:
            for line in lines:
                if line.endswith(b"\n") and (event := decode(line.decode())) is not None:
                    self._report(self._shown(event))

    def _shown(self, event: Event) -> Event:
        """Redacts an event. An error's text is truncated only afterwards, so that no secret is cut in two."""
        if not isinstance(event, Failed):
            return self._redactor.event(event)
        message, traceback = (self._redactor.text(_plain(x)) for x in (event.message, event.traceback))
        line = message.strip().partition("\n")[0]
        if len(line) > _LONGEST_MESSAGE:  # Keep the end, which has the place in the code or the remedy.
            line = f"{line[: _LONGEST_MESSAGE // 2]} [...] {line[-_LONGEST_MESSAGE // 2 :]}"
        return Failed(event.code, line, traceback[-_LONGEST_TRACEBACK:])

    def _follow_output(self) -> None:
        with io.TextIOWrapper(self._output, "utf-8", errors="replace", newline="\n") as output:
            while line := output.readline(2 * LONGEST_LINE):
                unread, rest = 0, line
                while not rest.endswith("\n") and (rest := output.readline(LONGEST_LINE)):
                    unread += len(rest.removesuffix("\n"))
                if not _GLOO_GREETING.search(line):
                    text = self._redactor.text(_plain(line.rstrip("\r\n")))
                    if unread:  # The cut may leave a piece of a secret that is too short to recognize.
                        text, unread = text[:-SHORTEST_PIECE], unread + SHORTEST_PIECE
                    self._report(Output(clip(text, unread)))


def _plain(text: str) -> str:
    return _TERMINAL_CODES.sub("", text)


def _open_pipe(mode: str, ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[IO[bytes], int]:
    """Returns this process's end of a new pipe, opened in `mode`, and the descriptor of the worker's end."""
    reader, writer = os.pipe()
    own, other = (reader, writer) if mode == "rb" else (writer, reader)
    theirs.callback(os.close, other)
    return ours.enter_context(os.fdopen(own, mode)), other


def _with_pool(environment: Mapping[str, str], assignment: Assignment) -> dict[str, str]:
    """Adds the variable that sizes JAX's GPU memory pool. A worker that plans reads the same variable."""
    variables = assignment.spec.get("environment", {}).get("variables", {})
    name, value = pool_setting(variables if any(map(variables.get, POOL_VARIABLES)) else environment)
    return {key: text for key, text in environment.items() if key not in POOL_VARIABLES} | {name: value}


def describe_exit(status: int) -> str:
    """`describe_exit(-9)` is "was killed by SIGKILL"."""
    if -status in set(signal.Signals):
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def free_port(host: str) -> int:
    """A port on which nothing listens now."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]
