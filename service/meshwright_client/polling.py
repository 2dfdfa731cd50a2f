"""Waiting for a job or a sweep to end."""

import math
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from meshwright_client.channels import ServiceError

_FIRST_POLL_SECONDS = 0.01
_POLL_SECONDS = 0.2


class _Status(Protocol):
    @property
    def state(self) -> str: ...

    @property
    def ended(self) -> bool: ...


_Ended = TypeVar("_Ended", bound=_Status)


def until_ended(subject: str, ask: Callable[[float], _Ended], timeout: float | None) -> _Ended:
    """`ask` takes the seconds for which it may wait for a service that is away."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    pause = _FIRST_POLL_SECONDS
    while True:
        try:
            status = ask(deadline - time.monotonic())
        except ServiceError as error:
            if error.code == "UNAVAILABLE" and time.monotonic() >= deadline:
                raise TimeoutError(f"{subject} was not seen to end in {timeout:g} seconds. {error}") from None
            raise
        if status.ended:
            return status
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{subject} is still {status.state} after {timeout:g} seconds.")
        time.sleep(pause)
        pause = min(2 * pause, _POLL_SECONDS)
