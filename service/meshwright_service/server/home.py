"""The folder with a service's store and token, which one service holds at a time."""

import fcntl
import json
import os
import re
import secrets
from pathlib import Path
from typing import Self

from meshwright.spec import InputError
from meshwright.storage.files import write_whole
from meshwright_client.discovery import ADDRESS_FILE, IDENTITY_FILE, TOKEN_FILE, VIEW_TOKEN_FILE, check_token
from meshwright_service.dashboard import viewing_key
from meshwright_service.server.tls import Tls
from meshwright_service.store import Store

SESSIONS_FILE = "sessions.json"
"""Beside the store: the digests of the dashboard's sessions."""

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----\s*")


class ServeError(Exception):
    """The service cannot start. The message is one line."""


class Home:
    def __init__(self, path: Path, lock: int | None = None) -> None:
        """`lock` is the open lock file that this process inherited from before it restarted, if any."""
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.lock = lock or os.open(path / "service.lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise ServeError(f"MESHWRIGHT_HOME: cannot write in {path}: {error.strerror}.") from None
        try:
            os.set_inheritable(self.lock, False)
            self._take_lock()
            # SQLite gives its other files this one's permissions.
            (path / "store.sqlite").touch(mode=0o600)
            self.store = Store(path / "store.sqlite")
        except BaseException:
            os.close(self.lock)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.store.close()
        for name in (ADDRESS_FILE, IDENTITY_FILE):
            (self.path / name).unlink(missing_ok=True)
        os.close(self.lock)

    def token(self) -> str:
        """MESHWRIGHT_TOKEN, or else the one in this folder, which is made on first use."""
        if given := os.environ.get("MESHWRIGHT_TOKEN", "").strip():
            return check_token(given, "MESHWRIGHT_TOKEN")
        path = self.path / TOKEN_FILE
        if not path.exists() or not path.read_bytes().strip():
            path.unlink(missing_ok=True)
            path.touch(mode=0o600)
            path.write_text(secrets.token_urlsafe(32) + "\n")
        return check_token(path.read_text(errors="replace").strip(), str(path))

    def view_token(self, token: str) -> str:
        """MESHWRIGHT_VIEW_TOKEN, or else one that follows from the token, which is put in this folder."""
        path = self.path / VIEW_TOKEN_FILE
        if given := os.environ.get("MESHWRIGHT_VIEW_TOKEN", "").strip():
            if given == token:
                raise InputError(
                    "MESHWRIGHT_VIEW_TOKEN: it is the token itself, which may do more. Use another."
                )
            path.unlink(missing_ok=True)
            return check_token(given, "MESHWRIGHT_VIEW_TOKEN")
        line = f"{viewing_key(token)}\n".encode()
        path.touch(mode=0o600)
        if path.read_bytes() != line:
            path.write_bytes(line)
        return viewing_key(token)

    def publish(self, address: str, tls: Tls | None = None) -> None:
        """Tells clients on this machine where the service listens, and how to know it."""
        if tls:
            # The file of the chain may hold the key too.
            chain = "".join(_CERTIFICATE.findall(tls.chain.decode(errors="replace") + "\n"))
            identity = {"name": tls.names[0].replace("*", "any"), "certificate": chain}
            write_whole(self.path / IDENTITY_FILE, json.dumps(identity))
        write_whole(self.path / ADDRESS_FILE, address + "\n")

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.pread(self.lock, 20, 0).decode(errors="replace").strip()
            raise ServeError(
                f"Another service (process {holder}) uses {self.path}. "
                "Stop it, or set MESHWRIGHT_HOME to another folder."
            ) from None
        os.ftruncate(self.lock, 0)
        os.pwrite(self.lock, f"{os.getpid()}\n".encode(), 0)
