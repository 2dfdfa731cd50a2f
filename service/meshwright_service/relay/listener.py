"""The relay's port. A process can join Ray only once, so each connection gets a process of its own."""

import contextlib
import socket
import socketserver
import subprocess
import sys
import threading
from collections.abc import Sequence

from meshwright.spec import InputError
from meshwright_service.relay.messages import PROTOCOL, Farewell, Hello
from meshwright_service.relay.wire import Wire, WireError

_SESSION = (sys.executable, "-P", "-m", "meshwright_service.relay.session")
_LEAVING_SECONDS = 20


class Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(
        self, host: str, port: int, ray_address: str, token: bytes, session: Sequence[str] = _SESSION
    ) -> None:
        """`session` is the command that serves one connection."""
        self._command, self._token = [*session, ray_address], token
        self._lock = threading.Lock()
        self._sessions: dict[str, tuple[Wire, subprocess.Popen[bytes]]] = {}
        """By the id of the service's store."""
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), socketserver.BaseRequestHandler)
        except OSError as error:
            raise InputError(f"--host, --port: cannot listen on {host}:{port}: {error.strerror}.") from None

    def finish_request(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        with contextlib.closing(Wire(request, Hello)) as wire, contextlib.suppress(WireError):
            wire.authenticate(self._token, is_relay=True)
            hello, _ = wire.receive()
            if hello.protocol != PROTOCOL:
                wire.send(Farewell("It has another version of Meshwright. Install the same on both."))
                return
            with self._lock:
                # A service that was cut off may still have one, which would undo what the next asks of Ray.
                self._end(hello.store_id)
                command = [*self._command, hello.store_id, str(request.fileno())]
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[request.fileno()])
                self._sessions[hello.store_id] = wire, process
            process.wait()

    def server_close(self) -> None:
        super().server_close()
        with self._lock:
            for store_id in list(self._sessions):
                self._end(store_id)

    def _end(self, store_id: str) -> None:
        if store_id not in self._sessions:
            return
        wire, process = self._sessions.pop(store_id)
        wire.hang_up()
        try:
            process.wait(_LEAVING_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
