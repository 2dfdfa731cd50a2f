"""The browsers that are signed in. They are kept in memory, and in a file to survive a restart."""

import asyncio
import contextlib
import hmac
import json
import logging
import secrets
import time
from pathlib import Path
from typing import NamedTuple

from meshwright.storage.files import write_whole

SESSION_SECONDS = 30 * 86_400
MOST_SESSIONS = 500
"""The limit applies to each token separately, so that no user can evict the others."""

_LOG = logging.getLogger(__name__)


class Session(NamedTuple):
    token: str
    """The digest of the token that it was signed in with. It lasts no longer than that token."""
    began: float


class Sessions:
    """A session is known by a digest of its cookie. `secret` keys the digests, so changing it ends all."""

    def __init__(self, path: Path, secret: str) -> None:
        self._path, self._secret = path, secret.encode()
        self._open: dict[str, Session] = {}
        self._writing = asyncio.Lock()
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
            stored = json.loads(path.read_bytes())
            if stored["secret"] == self._digest("secret"):
                self._open = {
                    digest: Session(str(token), float(began)) for digest, token, began in stored["open"]
                }
        self._stored = set(self._open)
        if not self._open:  # Or going back to an earlier token would bring its sessions back.
            self._remove_file()

    def find(self, cookie: str) -> Session | None:
        session = self._open.get(self._digest(cookie))
        return session if session and time.time() < session.began + SESSION_SECONDS else None

    async def begin(self, token: str, replacing: str) -> str:
        """Returns the new session's cookie, and ends that of the cookie `replacing`."""
        self._open.pop(self._digest(replacing), None)
        same_kind = [digest for digest, session in self._open.items() if session.token == token]
        for oldest in same_kind[: max(len(same_kind) + 1 - MOST_SESSIONS, 0)]:
            del self._open[oldest]
        cookie = secrets.token_hex(32)
        self._open[self._digest(cookie)] = Session(token, time.time())
        await self._save()
        return cookie

    async def end(self, cookie: str) -> None:
        if self._open.pop(self._digest(cookie), None):
            await self._save()

    async def _save(self) -> None:
        async with self._writing:
            await asyncio.to_thread(self._write, dict(self._open))

    def _write(self, sessions: dict[str, Session]) -> None:
        rows = [(digest, *session) for digest, session in sessions.items()]
        try:
            write_whole(self._path, json.dumps({"secret": self._digest("secret"), "open": rows}), mode=0o600)
            self._stored = set(sessions)
        except OSError as error:
            _LOG.warning(
                "Cannot write %s, so a restart may sign browsers out: %s.", self._path, error.strerror
            )
            # A restart must not bring back a session that has ended, and removing a file needs no space.
            if not self._stored <= sessions.keys():
                self._remove_file()

    def _remove_file(self) -> None:
        try:
            self._path.unlink(missing_ok=True)
            self._stored = set()
        except OSError as error:
            _LOG.error("Cannot remove %s, which holds ended sessions: %s.", self._path, error.strerror)

    def _digest(self, text: str) -> str:
        return hmac.new(self._secret, text.encode(errors="replace"), "sha256").hexdigest()
