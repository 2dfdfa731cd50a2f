"""Limits the memory that callers can make the service hold, and shares the event loop among streams."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from meshwright_protos.v1.limits import STREAM_OPENED

MOST_STREAMS = 500
MOST_HEALTH_STREAMS = 100
_MOST_MESSAGES_IN_A_ROUND = 4
_MOST_UPLOADS = 4
_MOST_HEALTH_REQUESTS = 2
_HEALTH_REQUEST_SECONDS = 2
_LONGEST_HEALTH_REQUEST = 1024


class TooManyStreams(Exception):
    pass


class Load:
    """Wraps handlers. Any request may be as large as a job's code, so only a few are read at a time."""

    def __init__(self) -> None:
        self._streams = _Count(MOST_STREAMS)
        self._health_streams = _Count(MOST_HEALTH_STREAMS)
        self._uploads = asyncio.Semaphore(_MOST_UPLOADS)
        self._health_requests = asyncio.Semaphore(_MOST_HEALTH_REQUESTS)
        self._sending = asyncio.Semaphore(_MOST_MESSAGES_IN_A_ROUND)

    def stream(self, method: Callable[..., AsyncIterator[Any]]) -> Callable[..., Awaitable[None]]:
        async def call(request: Any, context: Any) -> None:
            with self._streams.one():
                await context.send_initial_metadata([(STREAM_OPENED, "1")])
                async for response in method(request, context):
                    # A few messages in a round of the loop, however many streams have a backlog. The turn
                    # ends before the write, which waits for as long as its client does not read.
                    async with self._sending:
                        await asyncio.sleep(0)
                    await context.write(response)

        return call

    def upload(self, handler: Any) -> Any:
        async def call(requests: Any, context: Any) -> Any:
            async with self._uploads:
                return await handler.unary_unary(await _request(context), context)

        return _reading_late(call, handler)

    def health(self, handler: Any) -> Any:
        """Health checks need no token, so they have limits of their own and cannot crowd out other calls."""

        async def call(requests: Any, context: Any) -> Any:
            try:
                with contextlib.nullcontext() if handler.unary_unary else self._health_streams.one():
                    async with self._health_requests, asyncio.timeout(_HEALTH_REQUEST_SECONDS):
                        # No service has a longer name, and a stream would keep the whole request.
                        request = (await _request(context))[:_LONGEST_HEALTH_REQUEST]
                    method = handler.unary_unary or handler.unary_stream
                    return await method(handler.request_deserializer(request), context)
            except TooManyStreams as error:
                code, details = grpc.StatusCode.RESOURCE_EXHAUSTED, str(error)
            except TimeoutError:
                code, details = grpc.StatusCode.DEADLINE_EXCEEDED, "The request did not arrive."
            except DecodeError:
                code, details = grpc.StatusCode.INVALID_ARGUMENT, "This is not a HealthCheckRequest."
            return await context.abort(code, details)

        return _reading_late(call, handler._replace(request_deserializer=None))


class _Count:
    def __init__(self, most: int) -> None:
        self._most, self._open = most, 0

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        if self._open >= self._most:
            raise TooManyStreams(f"The service has its limit of {self._most} open streams. Close some first.")
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1


async def _request(context: Any) -> Any:
    if (request := await context.read()) is grpc.aio.EOF:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call has no request.")
    return request


def _reading_late(call: Callable[..., Awaitable[Any]], handler: Any) -> Any:
    """On the wire one request is a stream of one, and gRPC leaves a stream for its handler to read."""
    kind = (
        grpc.stream_unary_rpc_method_handler if handler.unary_unary else grpc.stream_stream_rpc_method_handler
    )
    return kind(call, handler.request_deserializer, handler.response_serializer)
