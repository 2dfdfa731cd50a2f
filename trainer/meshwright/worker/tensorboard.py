"""Writes the logged steps for TensorBoard, from a thread, so that slow storage holds up no step."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Iterator

from tensorboard.compat.proto import event_pb2

from meshwright.events import Evaluated, Event, Report, Saved, Started, Step
from meshwright.events.series import layer_series_of, series_before_training, series_of
from meshwright.storage import Claim
from meshwright.storage.buckets import BucketPath
from meshwright.storage.event_files import EventFiles

_FOLDER_SECONDS = 2.0
_BUCKET_SECONDS = 30.0
_LEAVING_SECONDS = 15.0
_MOST_WAITING = 100_000
_LARGEST_FLOAT32 = 3.4e38

_Logged = Started | Evaluated | Step


@contextlib.contextmanager
def also_to_tensorboard(report: Report, claim: Claim) -> Iterator[Report]:
    writer = _Writer(claim)

    def report_both(event: Event) -> None:
        report(event)
        writer.hear(event)

    with contextlib.closing(writer):
        yield report_both


class _Writer:
    def __init__(self, claim: Claim) -> None:
        directory = claim.directory.path
        header = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
        self._files = EventFiles(directory, claim.number, header.SerializeToString())
        self._pause = _BUCKET_SECONDS if isinstance(directory, BucketPath) else _FOLDER_SECONDS
        self._waiting = collections.deque[tuple[float, _Logged]]()
        self._due, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="tensorboard", daemon=True)

    def hear(self, event: Event) -> None:
        if isinstance(event, Started):  # Steps that come before it are an earlier attempt's.
            self._thread.start()
        if isinstance(event, _Logged) and self._thread.ident and len(self._waiting) < _MOST_WAITING:
            self._waiting.append((time.time(), event))
        elif isinstance(event, Saved):  # No later attempt would write these steps again.
            self._due.set()

    def close(self) -> None:
        self._is_closed = True
        self._due.set()
        if self._thread.ident:
            self._thread.join(_LEAVING_SECONDS)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._due.wait(self._pause)
            self._due.clear()
            is_last = self._is_closed
            # If the storage stays unreachable, the next save reports that.
            with contextlib.suppress(OSError):
                if events := self._waiting.copy():
                    self._files.append([_encode(moment, event) for moment, event in events])
                    for _ in events:
                        self._waiting.popleft()


def _encode(moment: float, event: _Logged) -> bytes:
    if isinstance(event, Started):
        # This makes TensorBoard forget what earlier attempts logged from that step on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        first = event.step + 1 if event.step else 0  # An attempt that begins anew evaluates step 0 again.
        return event_pb2.Event(wall_time=moment, step=first, session_log=start).SerializeToString()
    if isinstance(event, Evaluated):
        step, series = 0, series_before_training(event)
    else:
        step, series = event.step, series_of(event) | layer_series_of(event)
    message = event_pb2.Event(wall_time=moment, step=step)
    for name, value in series.items():
        bounded = math.copysign(math.inf, value) if abs(value) > _LARGEST_FLOAT32 else value
        message.summary.value.add(tag=name.replace(".", "/", 1), simple_value=bounded)
    return message.SerializeToString()
