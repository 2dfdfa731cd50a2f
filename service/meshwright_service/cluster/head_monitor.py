"""Notices that Ray's head is gone. Ray itself would block each call for a minute, and then end us."""

import socket
import threading
import time

import ray
from ray.exceptions import AuthenticationError
from ray.experimental.internal_kv import internal_kv_get_gcs_client

_PAUSE_SECONDS = 0.2
_FIRST_CALL_SECONDS = 0.1
_CALL_SECONDS = 2
_SILENCE_SECONDS = 20


class HeadMonitor:
    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self._address, self._node = context.gcs_address, ray.NodeID.from_hex(context.get_node_id())
        self._head = internal_kv_get_gcs_client()
        self._closed = threading.Event()
        self.loss: str | None = None
        """A sentence on how the head was lost. It is never cleared, since this process cannot rejoin Ray."""
        self._thread = threading.Thread(target=self._watch, name="head-monitor", daemon=True)
        self._thread.start()

    def close(self) -> bool:
        """Whether the head still answers, so that it is safe to call Ray."""
        self._closed.set()
        self._thread.join(3 * _CALL_SECONDS + 1)
        return self.loss is None and self._ask() is None

    def _watch(self) -> None:
        # Calls are counted too, so that a pause of this process is not taken for the head's silence.
        heard, unanswered = time.monotonic(), 0
        while self.loss is None and not self._closed.wait(_PAUSE_SECONDS):
            if (trouble := self._ask()) is None:
                heard, unanswered = time.monotonic(), 0
                continue
            what, is_certain = trouble
            unanswered += 1
            if is_certain or (unanswered > 3 and time.monotonic() - heard > _SILENCE_SECONDS):
                self.loss = f"Ray's head at {self._address} {what}."

    def _ask(self) -> tuple[str, bool] | None:
        """Pings the head. Returns None if it is healthy, or else the problem and whether it is permanent."""
        # Ray aborts this process if a call that is under way reaches a new head. So the first try is short,
        # and a head that is gone is noticed before another can have started.
        for seconds in (_FIRST_CALL_SECONDS, _CALL_SECONDS):
            try:
                (is_member,) = self._head.check_alive([self._node], timeout=seconds)
            except AuthenticationError:  # Each call carries the cluster's id, and a new head has another.
                return "has been replaced", True
            except Exception:
                if self._refuses():
                    return "is gone", True
            else:
                return None if is_member else ("has lost the node that this service runs on", True)
        return "does not answer", False

    def _refuses(self) -> bool:
        host, _, port = self._address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CALL_SECONDS).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False
