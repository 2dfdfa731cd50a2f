"""Calls and streams that outlast a restart of the service."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import grpc

from meshwright_client.channels import explain, open_channel
from meshwright_client.discovery import find_endpoint
from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_protos.v1.jobs_pb2_grpc import JobsStub
from meshwright_protos.v1.limits import STREAM_OPENED

_Response = TypeVar("_Response")
_Unary: TypeAlias = "Callable[[JobsStub], grpc.UnaryUnaryMultiCallable[Any, _Response]]"
_Streaming: TypeAlias = "Callable[[JobsStub], grpc.UnaryStreamMultiCallable[Any, _Response]]"
_DEADLINE_SECONDS = 60.0
_QUICK_PAUSES_SECONDS = (0.1, 0.2)
_LONGEST_PAUSE_SECONDS = 2.0
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Connection:
    """It waits only for a service that has answered before, so that a wrong address fails at once.

    A method is given as a function of the stub, since the stub changes when the service moves.
    """

    def __init__(
        self,
        address: str | None,
        token: str | None,
        ca: str | os.PathLike[str] | None,
        patience: float,
        notify: Callable[[str], None] | None,
    ) -> None:
        self._given, self._patience, self._notify = (address, token, ca), patience, notify or (lambda _: None)
        self._endpoint = find_endpoint(*self._given)
        self._channels = [open_channel(self._endpoint)]
        self._stub = JobsStub(self._channels[-1])
        self._closed = threading.Event()
        self.has_answered = False

    def close(self) -> None:
        self._closed.set()
        for channel in self._channels:
            channel.close()

    def call(
        self,
        method: "_Unary[_Response]",
        request: object,
        repeatable: bool = True,
        timeout: float | None = _DEADLINE_SECONDS,
        patience: float = 0,
    ) -> _Response:
        """A `repeatable` call does no harm if it arrives twice, so a broken connection is tried again.

        It is tried briefly, or for `patience` seconds, though no longer than the connection's own.
        """
        outage = _Outage()
        while True:
            try:
                response = method(self._stub)(request, metadata=self._metadata(), timeout=timeout)
            except grpc.RpcError as error:
                is_late = patience > 0 and error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                if not (repeatable and (error.code() in _LOST or is_late) and self._pause(outage, patience)):
                    raise explain(error, self._endpoint, timeout) from None
            else:
                self._answered(outage)
                return response

    def pages(self, method: "_Unary[Any]", request: Any) -> Iterator[Any]:
        """Yields each page of a list."""
        while True:
            yield (page := self.call(method, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def stream(
        self, method: "_Streaming[Any]", request: pb.WatchJobRequest | pb.StreamLogsRequest
    ) -> Iterator[Any]:
        """Yields a stream's messages. If the stream breaks, it is reopened at the last message's cursor."""
        outage = _Outage()
        while True:
            responses = method(self._stub)(request, metadata=self._metadata())
            try:
                # A quiet job sends no message that would show that the service is there.
                if STREAM_OPENED in dict(responses.initial_metadata() or ()):
                    self._answered(outage)
                    outage = _Outage()
                for response in responses:
                    request.cursor = response.cursor
                    yield response
                return
            except grpc.RpcError as error:
                if error.code() not in _LOST or not self._pause(outage, math.inf):
                    raise explain(error, self._endpoint) from None
            finally:
                responses.cancel()

    def stream_once(self, method: "_Streaming[_Response]", request: object) -> Iterator[_Response]:
        """For a stream that cannot go on from where it broke."""
        responses = method(self._stub)(request, metadata=self._metadata())
        try:
            yield from responses
        except grpc.RpcError as error:
            raise explain(error, self._endpoint) from None
        finally:
            responses.cancel()

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self._endpoint.token}"),) if self._endpoint.token else ()

    def _answered(self, outage: "_Outage") -> None:
        self.has_answered = True
        if outage.was_told:
            self._notify(f"The service at {self._endpoint.address} answers again.")

    def _pause(self, outage: "_Outage", patience: float) -> bool:
        """Waits for the next try, if there is to be one."""
        outage.began = outage.began or time.monotonic()
        patience = min(patience, self._patience) if self.has_answered else 0
        left = outage.began + patience - time.monotonic()
        if outage.tries < len(_QUICK_PAUSES_SECONDS):
            pause = _QUICK_PAUSES_SECONDS[outage.tries]
        elif left > 0:
            pause = min(0.1 * outage.tries, _LONGEST_PAUSE_SECONDS, left)
        else:
            return False
        if left > 0 and not (outage.was_told or self._closed.is_set()):
            outage.was_told = True
            limit = f" for up to {patience:.0f} seconds" if math.isfinite(patience) else ""
            self._notify(f"Lost the service at {self._endpoint.address}. Trying again{limit}.")
        outage.tries += 1
        if self._closed.wait(pause):
            return False
        self._follow_the_home()
        return True

    def _follow_the_home(self) -> None:
        """The next service on this home may have another port or certificate."""
        if not self._endpoint.is_published:
            return
        found = find_endpoint(*self._given)
        if found.is_published and found != self._endpoint:
            # The old channel stays open, since another thread may be about to call on it.
            self._channels.append(open_channel(found))
            self._endpoint, self._stub = found, JobsStub(self._channels[-1])


class _Outage:
    began = 0.0
    tries = 0
    was_told = False
