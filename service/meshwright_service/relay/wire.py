"""The connection between the service and its relay. A message is JSON, followed by an attachment of bytes."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import socket
import struct
import typing
from collections.abc import Iterator
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from meshwright.spec import InputError

SILENCE_SECONDS = 60
"""Both ends speak several times a second, so one that is silent for this long is lost."""

_HANDSHAKE_SECONDS = 10
_MOST_BYTES = 2**26


class WireError(Exception):
    """The connection is of no more use. The message says what the other end did, with no subject."""


def ray_token() -> bytes:
    """From where Ray takes it. The relay offers what Ray does, so it asks for the same token."""
    token = os.environ.get("RAY_AUTH_TOKEN", "").strip().encode(errors="surrogateescape")
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    with contextlib.suppress(OSError):
        token = token or path.read_bytes().strip()
    if not token:
        raise InputError(
            f"RAY_AUTH_TOKEN: it is not set, and {path} has no token. Give the service and its relay "
            "the token of the Ray cluster."
        )
    return token


class Wire:
    """One thread may send while another receives. Never use `Connection.recv`, which unpickles."""

    def __init__(self, connected: socket.socket, incoming: Any) -> None:
        """`incoming` is the union of the messages that the other end may send."""
        self.socket = connected
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._frames = Connection(os.dup(connected.fileno()))
        self._kinds = {kind.__name__: TypeAdapter(kind) for kind in typing.get_args(incoming) or [incoming]}

    def wait_at_most(self, seconds: int) -> None:
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))

    def authenticate(self, token: bytes, is_relay: bool) -> None:
        """Each end proves that it has the token, without sending it. The service goes first."""
        self.wait_at_most(_HANDSHAKE_SECONDS)
        steps = (deliver_challenge, answer_challenge) if is_relay else (answer_challenge, deliver_challenge)
        try:
            with _in_touch():
                for step in steps:
                    step(self._frames, token)
        except (multiprocessing.AuthenticationError, AssertionError, ValueError):
            raise WireError("has another RAY_AUTH_TOKEN") from None

    def send(self, message: object, attachment: bytes = b"") -> None:
        text = json.dumps([type(message).__name__, message], default=_as_json)
        with _in_touch():
            self._frames.send_bytes(text.encode())
            self._frames.send_bytes(attachment)

    def receive(self) -> tuple[Any, bytes]:
        with _in_touch():
            text, attachment = self._frames.recv_bytes(_MOST_BYTES), self._frames.recv_bytes(_MOST_BYTES)
        try:
            kind, values = json.loads(text)
            return self._kinds[kind].validate_python(values), attachment
        except (KeyError, RecursionError, TypeError, ValueError):
            raise WireError("sent a message that cannot be read") from None

    def stop_sending(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def hang_up(self) -> None:
        """Wakes whoever waits on the connection, in any process."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._frames.close()
        self.socket.close()


@contextlib.contextmanager
def _in_touch() -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise WireError("does not answer") from None
    except (EOFError, OSError):
        raise WireError("has ended the connection") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
