"""Who may look, and who may act.

A browser sends a host's cookies to all of its ports, and with requests that other sites start. So the cookie
only opens pages. To act, a page sends a key from its own storage, which no other site or port can read.
"""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from urllib.parse import parse_qs, quote, urlencode

from fastapi import Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from meshwright_service.dashboard.rendering import page

ACTIONS = "/actions/"
HEALTH = "/healthz"
_KEY_HEADER = "x-meshwright-key"
_KEY_COOKIE = "meshwright_key"
"""Carries the key to the first page, which moves it into its storage."""
_KEY_COOKIE_SECONDS = 30
_COOKIE_SECONDS = 30 * 86_400
_LONGEST_FORM_BYTES = 4096


@dataclass(frozen=True)
class Keys:
    token: str = field(repr=False)
    view_token: str = field(repr=False)


def viewing_key(token: str) -> str:
    """The view token of a service that was given none. The token cannot be had from it."""
    return _derived(token, "dashboard")


class Access:
    """Takes a token from a form, from `?token=` or as a bearer."""

    def __init__(self, keys: Keys) -> None:
        self._token, self._either = keys.token, (keys.token, keys.view_token)
        self._cookie_name = f"meshwright_{_derived(keys.token, 'name')[:12]}"
        self._cookie = _derived(keys.token, f"cookie {keys.view_token}")
        self._key = _derived(keys.token, "actions")

    async def __call__(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        path, is_post = request.scope["path"], request.method == "POST"
        if path == HEALTH and not is_post:
            return await call_next(request)
        if is_post and _is_from_elsewhere(request):
            return JSONResponse({"error": "This request came from another site."}, 403)
        if is_post and path == "/sign-out":
            response: Response = RedirectResponse("/", status_code=303)
            response.delete_cookie(self._cookie_name)
            return response
        if is_post and path.startswith(ACTIONS) and self._may_look(request):
            if self._may_act(request):
                return await call_next(request)
            return JSONResponse({"error": "This browser may only look. Sign in with the token to act."}, 403)
        offered = await _token_in_form(request) if is_post else request.query_params.get("token")
        if offered is not None and _is_one_of(offered.strip(), *self._either):
            return self._sign_in(request, may_act=_is_one_of(offered.strip(), self._token))
        if not is_post and self._may_look(request):
            return await call_next(request)
        return page("sign_in.html", 401, refused=offered is not None)

    def _sign_in(self, request: Request, may_act: bool) -> Response:
        # Exactly one leading slash, or a browser would take the path for another site.
        path = "/" + quote(request.scope["path"].lstrip("/"))
        query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
        response = RedirectResponse("/" if path == "/sign-in" else f"{path}?{query}".rstrip("?"), 303)
        secure = request.scope["scheme"] == "https"
        response.set_cookie(
            self._cookie_name, self._cookie, _COOKIE_SECONDS, secure=secure, httponly=True, samesite="lax"
        )
        if may_act:
            response.set_cookie(_KEY_COOKIE, self._key, _KEY_COOKIE_SECONDS, secure=secure, samesite="strict")
        return response

    def _may_look(self, request: Request) -> bool:
        cookie = request.cookies.get(self._cookie_name, "")
        return _is_one_of(cookie, self._cookie) or _is_one_of(_bearer(request), *self._either)

    def _may_act(self, request: Request) -> bool:
        key = request.headers.get(_KEY_HEADER, "")
        return _is_one_of(key, self._key) or _is_one_of(_bearer(request), self._token)


async def read_body(request: Request, most_bytes: int) -> bytes | None:
    """None for one that is longer."""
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
