"""Wraps every call: checks the token (except for health checks), limits load, and maps errors to statuses."""

import logging
import sqlite3
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from meshwright.spec import InputError
from meshwright_service.api.callers import Unauthenticated, caller_of
from meshwright_service.api.load import Load, TooManyStreams
from meshwright_service.jobs import Conflict, Denied, DuplicateRequest, NotFound, PlanFailed, Users
from meshwright_service.scheduler import PlannerBusy, PlanTimeout
from meshwright_service.store import StoreFull

_LOG = logging.getLogger(__name__)
_HEALTH = "/grpc.health.v1.Health/"
_UPLOADS = ("/meshwright.v1.Jobs/SubmitJob", "/meshwright.v1.Jobs/SubmitSweep")
# Details travel in a header, where one byte can take three, and clients refuse headers over 8 KiB.
_LONGEST_DETAILS_BYTES = 2_000
_STATUS: dict[type[Exception], grpc.StatusCode] = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Denied: grpc.StatusCode.PERMISSION_DENIED,
    NotFound: grpc.StatusCode.NOT_FOUND,
    Conflict: grpc.StatusCode.FAILED_PRECONDITION,
    DuplicateRequest: grpc.StatusCode.ALREADY_EXISTS,
    PlanFailed: grpc.StatusCode.FAILED_PRECONDITION,
    PlannerBusy: grpc.StatusCode.RESOURCE_EXHAUSTED,
    StoreFull: grpc.StatusCode.RESOURCE_EXHAUSTED,
    TooManyStreams: grpc.StatusCode.RESOURCE_EXHAUSTED,
    PlanTimeout: grpc.StatusCode.DEADLINE_EXCEEDED,
}


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, users: Users) -> None:
        self._users = users
        self._load = Load()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        if handler_call_details.method.startswith(_HEALTH):
            handler = await continuation(handler_call_details)
            return handler and self._load.health(handler)
        try:
            caller_of(self._users, handler_call_details.invocation_metadata)
        except Unauthenticated:
            # This kind of handler answers without reading a request, whichever kind of call it is.
            return grpc.stream_stream_rpc_method_handler(_refuse)
        handler = await continuation(handler_call_details)
        if handler is not None and handler.unary_unary:
            handler = handler._replace(unary_unary=_with_status(handler.unary_unary))
            return self._load.upload(handler) if handler_call_details.method in _UPLOADS else handler
        if handler is not None and handler.unary_stream:
            return handler._replace(
                unary_stream=_with_status(self._load.stream(self._while_valid(handler.unary_stream)))
            )
        return handler

    def _while_valid(self, method: Callable[..., AsyncIterator[Any]]) -> Callable[..., AsyncIterator[Any]]:
        """A stream sends nothing more once its token is revoked."""

        async def call(request: Any, context: Any) -> AsyncIterator[Any]:
            async for response in method(request, context):
                caller_of(self._users, context.invocation_metadata())
                yield response

        return call


async def _refuse(requests: Any, context: Any) -> Any:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(Unauthenticated()))


def _with_status(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    async def call(request: Any, context: Any) -> Any:
        try:
            return await method(request, context)
        except grpc.aio.InternalError:  # A write failed, because the client has gone.
            return None
        except Exception as error:
            _fail(context, error)

    return call


def _fail(context: Any, error: Exception) -> None:
    """Sets the call's status. `context.abort` would keep the request in memory until a full collection."""
    code, details = _status(error)
    short = details.encode(errors="backslashreplace")[:_LONGEST_DETAILS_BYTES]
    context.set_code(code)
    context.set_details(short.decode(errors="ignore"))
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = None


def _status(error: Exception) -> tuple[grpc.StatusCode, str]:
    for kind, code in _STATUS.items():
        if isinstance(error, kind):
            return code, str(error)
    _LOG.error("A call failed.", exc_info=error)
    if isinstance(error, sqlite3.Error):
        return grpc.StatusCode.INTERNAL, f"The service's store failed: {error}."
    return grpc.StatusCode.INTERNAL, "The service failed. Its own output says why."
