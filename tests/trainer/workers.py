"""Real workers, forked from standbys that end with the test."""

import contextlib
import functools
import queue
import subprocess

from meshwright.events import Exited
from meshwright.launch import WorkerProcess
from meshwright.launch.standby import Standbys


@contextlib.contextmanager
def standbys_in(folder):
    """Gives them with their lifeline."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as lifeline:
        yield Standbys(folder, lifeline.pid), lifeline


class Worker:
    def __init__(self, standbys, assignment, environment):
        self._inbox = queue.Queue()
        start = functools.partial(standbys.start, assignment.code, lambda: True)
        self.process = WorkerProcess(assignment, self._inbox.put, environment, start=start)

    def until(self, kind=Exited):
        """Its next events, up to the first of that kind."""
        events = [self._inbox.get(timeout=200)]
        while not isinstance(events[-1], kind | Exited):
            events.append(self._inbox.get(timeout=200))
        assert isinstance(events[-1], kind), events
        return events
