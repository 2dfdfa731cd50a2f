"""Who may look, and who may act.

A browser sends a host's cookies to all of its ports, and with requests that other sites start. So the cookie
only opens pages. To act, a page sends a key from its own storage, which no other site or port can read.
Both belong to one session, and are worthless once that has ended.
"""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, quote, urlencode

from fastapi import Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from meshwright_service.dashboard.rendering import page
from meshwright_service.dashboard.sessions import SESSION_SECONDS, Sessions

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
    """Takes a token from a form, from `?token=` or as a bearer."""

    def __init__(self, keys: Keys, sessions_file: Path) -> None:
        self._token, self._either = keys.token, (keys.token, keys.view_token)
        self._cookie_name = f"meshwright_{_derived(keys.token, 'name')[:12]}"
        self._sessions = Sessions(sessions_file, _derived(keys.token, f"sessions {keys.view_token}"))

    async def __call__(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        path, is_post = request.scope["path"], request.method == "POST"
        request.state.may_look = request.state.may_act = False
        if path == HEALTH and not is_post:
            return await call_next(request)
        if is_post and _is_from_elsewhere(request):
            return JSONResponse({"error": "This request came from another site."}, 403)
        cookie, bearer = request.cookies.get(self._cookie_name, ""), _bearer(request)
        if is_post and path == "/sign-out":
            return await self._sign_out(cookie)
        session, has_token = self._sessions.find(cookie), _is_one_of(bearer, self._token)
        request.state.may_look = may_look = session is not None or _is_one_of(bearer, *self._either)
        request.state.may_act = has_token or (session is not None and session.may_act)
        if is_post and path.startswith(ACTIONS) and may_look:
            has_key = _is_one_of(request.headers.get(_KEY_HEADER, ""), self._key_of(cookie))
            if has_token or (request.state.may_act and has_key):
                return await call_next(request)
            return JSONResponse({"error": "This browser may only look. Sign in with the token to act."}, 403)
        offered = await _token_in_form(request) if is_post else request.query_params.get("token")
        if offered is not None and _is_one_of(offered.strip(), *self._either):
            return await self._sign_in(request, cookie, may_act=_is_one_of(offered.strip(), self._token))
        if not is_post and may_look:
            return await call_next(request)
        return await page(request, "sign_in.html", 401, refused=offered is not None)

    async def _sign_in(self, request: Request, earlier_cookie: str, may_act: bool) -> Response:
        # Exactly one leading slash, or a browser would take the path for another site.
        path = "/" + quote(request.scope["path"].lstrip("/"))
        query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
        response = RedirectResponse("/" if path == "/sign-in" else f"{path}?{query}".rstrip("?"), 303)
        secure = request.scope["scheme"] == "https"
        cookie = await self._sessions.begin(may_act, replacing=earlier_cookie)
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


def _is_one_of(given: str, *secrets: str) -> bool:
    return any(hmac.compare_digest(given.encode(errors="replace"), secret.encode()) for secret in secrets)
