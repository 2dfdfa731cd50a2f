"""Credentials that are written into URLs: a user and password, a token, or a signature."""

import functools
import json
import re
from collections.abc import Iterator
from typing import TypeVar

from meshwright.events.texts import map_texts

HIDDEN = "[CREDENTIALS]"

_Value = TypeVar("_Value")
# `git@` is the user of every Git host's SSH URLs, and `${NAME}` is pip's way to keep a value out of a URL.
_NO_SECRET = r"git@|\$\{\w++\}@|[^\s/:@]++:\$\{\w++\}@"
# A password that was pasted in may hold `/`, `?` or `#`. Digits before one of those are a port.
_UNESCAPED = r"[^\s/:@\[\"<>]++:(?!\d*+[/?#])[^\s:@\"<>]++"
_USER = re.compile(rf"://(?!{_NO_SECRET})(?P<value>[^\s/?#\"<>]+|{_UNESCAPED})(?=@)")
_NAMES = (
    "token",
    "signature",
    "password",
    "secret",
    "credential",
    "apikey",
    "api_key",
    "[?&#]sig",
    "[?&#]key",
)
# The name is read once and then judged by its end, which is far quicker on a long text.
_ENDS = "|".join(f"(?<={name}=)" for name in _NAMES)
_PARAMETER = re.compile(rf"(?P<name>[?&#][\w-]{{3,34}}+=)(?:{_ENDS})(?P<value>[^\s&#\"'<>]+)", re.IGNORECASE)
_SHORTEST_TOKEN = 20


def hide_credentials(text: str) -> str:
    if "://" not in text and "?" not in text:
        return text
    return _PARAMETER.sub(rf"\g<name>{HIDDEN}", _USER.sub(f"://{HIDDEN}", text))


def without_credentials(value: _Value) -> _Value:
    """Hides the credentials in a value of JSON's types, such as a job."""
    text = json.dumps(value)  # Far quicker than a walk.
    return json.loads(hidden) if ("://" in text or "?" in text) and (hidden := _hidden_in(text)) else value


@functools.lru_cache(maxsize=32)  # The service shows the same jobs at every call.
def _hidden_in(text: str) -> str | None:
    """The JSON `text` with its credentials hidden, or None if it has none."""
    hidden = json.dumps(map_texts(hide_credentials, json.loads(text)))
    return None if hidden == text else hidden


def credentials_in(text: str) -> Iterator[str]:
    """Yields each password and token in URLs. A short lone user is skipped: it is a name, also in paths."""
    if "://" not in text:
        return
    yield from (found["value"] for found in _PARAMETER.finditer(text))
    for found in _USER.finditer(text):
        user, colon, password = found["value"].partition(":")
        if colon or len(user) >= _SHORTEST_TOKEN:
            yield password or user
