"""Who a browser is signed in as.

A browser sends a host's cookies to all of its ports, and with requests that other sites start. So the cookie
only opens pages. To act, a page sends a key from its own storage, which no other site or port can read.
Both belong to one session, and are worthless once that has ended.
"""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qs, quote, urlencode

from fastapi import Depends, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from meshwright_service.dashboard.rendering import VIEW_TOKEN_HOLDER, page
from meshwright_service.dashboard.sessions import SESSION_SECONDS, Sessions
from meshwright_service.jobs import Act, Principal, Users, may, token_digest

ACTIONS = "/actions/"
HEALTH = "/healthz"
_KEY_HEADER = "x-meshwright-key"
_KEY_COOKIE = "meshwright_key"
"""Carries the key to the first page, which moves it into its storage."""
_KEY_COOKIE_SECONDS = 30
_LONGEST_FORM_BYTES = 4096


@dataclass(frozen=True)
class Keys:
    token: str = field(repr=False)
    view_token: str = field(repr=False)


def viewing_key(token: str) -> str:
    """The view token of a service that was given none. The full token cannot be derived from it."""
    return _derived(token, "dashboard")


class Access:
    """Finds who a request is from, by its session or by a token in a form, in `?token=` or as a bearer.

    What they may do is for the operations to decide.
    """

    def __init__(self, keys: Keys, users: Users, sessions_file: Path) -> None:
        self._token, self._users, self._view_digest = keys.token, users, token_digest(keys.view_token)
        self._cookie_name = f"meshwright_{_derived(keys.token, 'name')[:12]}"
        self._sessions = Sessions(sessions_file, _derived(keys.token, f"sessions {keys.view_token}"))

    async def __call__(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        path, is_post = request.scope["path"], request.method == "POST"
        request.state.caller = None
        if path == HEALTH and not is_post:
            return await call_next(request)
        if is_post and _is_from_elsewhere(request):
            return JSONResponse({"error": "This request came from another site."}, 403)
        cookie = request.cookies.get(self._cookie_name, "")
        if is_post and path == "/sign-out":
            return await self._sign_out(cookie)
        session, bearer = self._sessions.find(cookie), self._holder_of(token_digest(_bearer(request)))
        request.state.caller = caller = bearer or (self._holder_of(session.token) if session else None)
        if is_post and path.startswith(ACTIONS) and caller:
            if bearer or _is_same(request.headers.get(_KEY_HEADER, ""), self._key_of(cookie)):
                return await call_next(request)
            refusal = "This browser may only look. Sign in with your token to act."
            return JSONResponse({"error": refusal, "is_key_refused": True}, 403)
        offered = await _token_in_form(request) if is_post else request.query_params.get("token")
        if offered is not None and (holder := self._holder_of(digest := token_digest(offered.strip()))):
            return await self._sign_in(request, cookie, digest, may_act=may(holder, Act.SUBMIT))
        if not is_post and caller:
            return await call_next(request)
        return await page(request, "sign_in.html", 401, refused=offered is not None)

    def _holder_of(self, digest: str) -> Principal | None:
        return VIEW_TOKEN_HOLDER if _is_same(digest, self._view_digest) else self._users.holder_of(digest)

    async def _sign_in(self, request: Request, earlier_cookie: str, digest: str, may_act: bool) -> Response:
        # Exactly one leading slash, or a browser would take the path for another site.
        path = "/" + quote(request.scope["path"].lstrip("/"))
        query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
        response = RedirectResponse("/" if path == "/sign-in" else f"{path}?{query}".rstrip("?"), 303)
        secure = request.scope["scheme"] == "https"
        cookie = await self._sessions.begin(digest, replacing=earlier_cookie)
        response.set_cookie(
            self._cookie_name, cookie, SESSION_SECONDS, secure=secure, httponly=True, samesite="lax"
        )
        if may_act:
            key = self._key_of(cookie)
            response.set_cookie(_KEY_COOKIE, key, _KEY_COOKIE_SECONDS, secure=secure, samesite="strict")
        return response

    async def _sign_out(self, cookie: str) -> Response:
        await self._sessions.end(cookie)
        response = RedirectResponse("/", status_code=303)
        response.delete_cookie(self._cookie_name)
        response.delete_cookie(_KEY_COOKIE)
        return response

    def _key_of(self, cookie: str) -> str:
        return _derived(self._token, f"actions {cookie}")


async def _caller(request: Request) -> Principal:
    return request.state.caller


Caller = Annotated[Principal, Depends(_caller)]
"""A route's parameter for who is signed in."""


async def read_body(request: Request, most_bytes: int) -> bytes | None:
    """The request's body, or None if it is longer than `most_bytes`."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            return None
    return bytes(body)


def _is_from_elsewhere(request: Request) -> bool:
    """Browsers send the first header only over TLS and on loopback. A program sends neither."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


async def _token_in_form(request: Request) -> str:
    body = await read_body(request, _LONGEST_FORM_BYTES) or b""
    return parse_qs(body.decode(errors="replace")).get("token", [""])[0]


def _bearer(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _derived(token: str, purpose: str) -> str:
    return hmac.new(token.encode(), purpose.encode(), "sha256").hexdigest()[:32]


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
