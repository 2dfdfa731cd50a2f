"""The worker's end of the pipes to its parent."""

import os
import signal
import threading
from typing import Any

from meshwright.events import Event, encode
from meshwright.launch import Assignment
from meshwright.launch.assignment import EVENTS_DESCRIPTOR


class Channel:
    def __init__(self) -> None:
        descriptor = int(os.environ.pop(EVENTS_DESCRIPTOR))
        os.set_inheritable(descriptor, False)
        self._events = os.fdopen(descriptor, "w", encoding="utf-8", buffering=1)
        # The user's code gets an empty standard input, so that it cannot read our orders or wait on them.
        self._orders = os.fdopen(os.dup(0), encoding="utf-8")
        with open(os.devnull) as empty:
            os.dup2(empty.fileno(), 0)
        self._lock = threading.Lock()
        self._stop = False

    def stop_on_signals(self) -> None:
        """For a job that can save first. Otherwise a signal ends the process as usual."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._request_stop)

    def receive(self) -> Assignment:
        if not (line := self._orders.readline()):
            os._exit(1)
        return Assignment.decode(line)

    def listen(self) -> None:
        """From now on, a thread waits for a stop and for the parent's death."""
        threading.Thread(target=self._listen, daemon=True).start()

    def report(self, event: Event) -> None:
        with self._lock:
            self._events.write(encode(event) + "\n")

    def wants_to_stop(self) -> bool:
        return self._stop

    def _request_stop(self, *_: Any) -> None:
        self._stop = True

    def _listen(self) -> None:
        for line in self._orders:
            if line.strip() == "stop":
                self._request_stop()
        os._exit(1)  # The parent is gone, and nobody else would free the devices.
