"""Credentials that are written into URLs: a user and password, a token, or a signature."""

import json
import re
from collections.abc import Iterator
from typing import TypeVar

from meshwright.events.texts import map_texts

HIDDEN = "[CREDENTIALS]"

_Value = TypeVar("_Value")
# `git@` is the user of every Git host's SSH URLs, and `${NAME}` is pip's way to keep a value out of a URL.
_USER = r"(?<=://)(?!git@|\$\{\w+\}@|[^\s/:@]+:\$\{\w+\}@)[^\s/?#\"<>]+(?=@)"
_PARAMETER = (
    r"(?P<name>[?&](?:[\w-]{0,24}(?:token|signature|password|secret|credential|api_?key)|sig|key)=)"
    r"(?P<value>[^\s&#\"'<>]+)"
)
_CREDENTIALS = re.compile(f"{_USER}|{_PARAMETER}", re.IGNORECASE)


def hide_credentials(text: str) -> str:
    return _CREDENTIALS.sub(rf"\g<name>{HIDDEN}", text) if "://" in text or "?" in text else text


def without_credentials(value: _Value) -> _Value:
    """Of a value of JSON's types, such as a job."""
    text = json.dumps(value)  # Far quicker than a walk.
    return map_texts(hide_credentials, value) if "://" in text or "?" in text else value


def credentials_in(text: str) -> Iterator[str]:
    """Each password, or else the token that stands in for the user."""
    for found in _CREDENTIALS.finditer(text) if "://" in text else ():
        user, _, password = found[0].partition(":")
        yield found["value"] or password or user
