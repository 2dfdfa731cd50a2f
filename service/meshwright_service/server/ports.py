"""The two ports, taken before anything slow starts so that a taken one is reported at once."""

import errno
import ipaddress
import socket
from typing import Self

from meshwright.spec import InputError
from meshwright_service.server.home import ServeError
from meshwright_service.server.tls import Tls

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Ports:
    """Port 0 takes any free one."""

    def __init__(
        self, host: str, port: int, dashboard_port: int, tls: Tls | None = None, unencrypted: bool = False
    ) -> None:
        """`unencrypted` allows a host beyond loopback with no `tls`."""
        self.tls = tls
        if port == dashboard_port != 0:
            raise InputError(f"--dashboard-port: {port} is also --port. Give each its own.")
        bound = _resolve(host)
        if not (bound.is_loopback or tls or unencrypted):
            raise InputError(
                f"--host: other machines can reach {host}, and would send the token unencrypted. "
                "Give --tls-cert and --tls-key, or on a network that you trust, --allow-unencrypted."
            )
        self.api = _listen(bound, port, "--port")
        try:
            self.dashboard = _listen(bound, dashboard_port, "--dashboard-port")
        except BaseException:
            self.api.close()
            raise
        # Connections inherit this. asyncio would not set it on a socket that names no protocol, and each
        # response's body would then wait 40 ms for the acknowledgement of its headers.
        self.dashboard.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.numbers: tuple[int, int] = (self.api.getsockname()[1], self.dashboard.getsockname()[1])
        self.is_loopback = bound.is_loopback
        self.api_binding = _join(str(bound), self.api)
        local = ("::1" if bound.version == 6 else "127.0.0.1") if bound.is_unspecified else str(bound)
        self.api_address = _join(local, self.api)
        """As a client on this machine reaches it."""
        self.api_url = f"{'grpcs://' if tls else '' if self.is_loopback else 'grpc://'}{self.api_address}"
        """With a scheme wherever a client would otherwise guess wrong."""
        names = [name for name in tls.names if "*" not in name] if tls else []
        shown = local if local in names or not names else names[0]
        self.dashboard_url = f"{'https' if tls else 'http'}://{_join(shown, self.dashboard)}/"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.api.close()
        self.dashboard.close()


def _resolve(host: str) -> _Address:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return ipaddress.ip_address(
            socket.getaddrinfo(host.strip("[]"), 0, family, socket.SOCK_STREAM)[0][4][0]
        )
    except (socket.gaierror, UnicodeError):
        raise InputError(f"--host: {host!r} is not known. Use an address of this machine.") from None


def _listen(host: _Address, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server(
            (str(host), port), family=socket.AF_INET6 if host.version == 6 else socket.AF_INET
        )
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise InputError(f"--host: {host} is not an address of this machine.") from None
        problem = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        raise ServeError(f"{flag}: port {port} on {host} {problem}. Choose another.") from None


def _join(host: str, listener: socket.socket) -> str:
    return f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
