"""The worker's end of the pipes to its parent."""

import json
import os
import signal
import threading
import time
from typing import Any

from meshwright.events import Event, encode
from meshwright.events.progress import heartbeat
from meshwright.launch import Assignment
from meshwright.launch.assignment import EVENTS_DESCRIPTOR
from meshwright.launch.child import die_with_parent
from meshwright.worker.profiling import profile

_HEARTBEAT_SECONDS = 5.0
_TICK_SECONDS = 0.05


class Channel:
    def __init__(self) -> None:
        die_with_parent()
        descriptor = int(os.environ.pop(EVENTS_DESCRIPTOR))
        os.set_inheritable(descriptor, False)
        self._events = os.fdopen(descriptor, "w", encoding="utf-8", buffering=1)
        # The user's code gets an empty standard input, so that it cannot read our orders or wait on them.
        self._orders = os.fdopen(os.dup(0), encoding="utf-8")
        with open(os.devnull) as empty:
            os.dup2(empty.fileno(), 0)
        self._lock = threading.Lock()
        self._stop = self._preempted = False
        self._held: list[str] = []

    def stop_on_signals(self) -> None:
        """Makes SIGTERM and SIGINT ask the job to save and stop. Otherwise they end the process as usual."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._preempt)

    def receive(self) -> Assignment:
        if not (line := self._orders.readline()):
            os._exit(1)
        return Assignment.decode(line)

    def listen(self, shortest_deadline: float) -> None:
        """From now on, one thread waits for orders and for the parent's death, and one sends heartbeats."""
        threading.Thread(target=self._listen, daemon=True).start()
        seconds = min(max(shortest_deadline / 8, _TICK_SECONDS), _HEARTBEAT_SECONDS)
        threading.Thread(target=self._beat, args=[seconds], daemon=True).start()

    def report(self, event: Event) -> None:
        with self._lock:
            self._events.write(encode(event) + "\n")

    def beat(self) -> None:
        self.report(heartbeat(self._preempted))

    def wants_to_stop(self) -> bool:
        return self._stop

    def held(self) -> list[str]:
        """The checkpoints that the parent has asked to be left alone."""
        return self._held

    def _preempt(self, *_: Any) -> None:
        self._stop = self._preempted = True

    def _beat(self, seconds: float) -> None:
        """Sends a heartbeat every `seconds`, and at once on a preemption, since a kill may follow."""
        told, due = False, 0.0
        while True:
            if time.monotonic() >= due or told != self._preempted:
                told, due = self._preempted, time.monotonic() + seconds
                self.beat()
            time.sleep(_TICK_SECONDS)

    def _listen(self) -> None:
        for line in self._orders:
            order, _, arguments = line.strip().partition(" ")
            if order == "stop":
                self._stop = True
            elif order == "hold":
                self._held = json.loads(arguments)
            elif order == "profile":
                threading.Thread(target=profile, args=json.loads(arguments), daemon=True).start()
        os._exit(1)  # The parent is gone, and nobody else would free the devices.
