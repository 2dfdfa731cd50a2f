"""Who a call is from."""

from collections.abc import Iterable
from typing import Any

from meshwright_service.jobs import Principal, Users, token_digest


class Unauthenticated(Exception):
    def __init__(self) -> None:
        super().__init__("Send a token that has not been revoked, as `authorization: Bearer TOKEN`.")


def caller_of(users: Users, metadata: Iterable[tuple[str, Any]] | None) -> Principal:
    header = dict(metadata or ()).get("authorization")
    scheme, _, token = header.partition(" ") if isinstance(header, str) else ("", "", "")
    if scheme.lower() != "bearer" or (caller := users.holder_of(token_digest(token))) is None:
        raise Unauthenticated
    return caller
