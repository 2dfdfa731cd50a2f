"""Keeps secrets' values out of what a worker reports."""

import dataclasses
import json
import re
import urllib.parse
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from meshwright.events import Described, Evaluated, Event, Notice, Planned, Result, Sampled, Scored, Step
from meshwright.events.texts import map_texts
from meshwright.spec.credentials import HIDDEN, credentials_in, hide_credentials

SHORTEST_PIECE = 12
"""This many characters in a row count as a secret, since libraries cut and wrap what they print."""

BUCKET_SECRETS = {
    "s3://": (
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN",
        "AWS_SSE_CUSTOMER_KEY_BASE64",
    ),
    "gs://": ("GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_BEARER_TOKEN"),
}
"""The variables that hold each kind of bucket's secrets. A worker that needs them gets them."""

_SHORTEST_PART = 8
_STORAGE_SECRETS = ("HF_TOKEN", *(name for names in BUCKET_SECRETS.values() for name in names))


class Redactor:
    """Replaces secrets in text. It guards against accidents, and not against code that encodes a secret."""

    def __init__(self, secrets: Mapping[str, str], passwords: Collection[str] = ()) -> None:
        """Each of `secrets` is replaced by its name. `passwords` come from URLs, and become `HIDDEN`."""
        labels = {value: HIDDEN for value in passwords if len(value) >= _SHORTEST_PART}
        labels |= {value: f"[{name}]" for name, value in secrets.items() if value}
        self._labels = {form: label for value, label in labels.items() for form in _forms(value)}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._labels, key=len, reverse=True))))
        self._pieces = {piece: label for form, label in self._labels.items() for piece in _pieces(form)}

    @classmethod
    def of_job(
        cls, spec: dict[str, Any], environment: Mapping[str, str], names: Collection[str]
    ) -> "Redactor":
        """For the secrets in `names`, the storage's, and those in the URLs of the job and its variables."""
        keys = [name for name in _STORAGE_SECRETS if len(environment.get(name, "")) >= _SHORTEST_PART]
        texts = (json.dumps(spec, ensure_ascii=False), *environment.values())
        found = [password for text in texts for password in credentials_in(text)]
        secrets = {name: environment[name] for name in (*keys, *names) if name in environment}
        return cls(secrets, [*found, *map(urllib.parse.unquote, found)])

    def text(self, text: str) -> str:
        """Redacts text that people read. Long pieces of a secret are removed too."""
        text = hide_credentials(self._whole(text))
        if not self._pieces or self._pieces.keys().isdisjoint(_pieces(text)):
            return text
        parts, end = [], -1
        for start, piece in enumerate(_pieces(text)):
            if piece in self._pieces:
                if start > end:
                    parts += [text[max(end, 0) : start], self._pieces[piece]]
                end = start + SHORTEST_PIECE
        return "".join([*parts, text[end:]])

    def event(self, event: Event) -> Event:
        match event:
            case Notice(text):
                return Notice(self.text(text))
            case Planned(plan):
                return Planned({**plan, "notes": map_texts(self.text, plan.get("notes", ()))})
            case Described() | Sampled() | Scored():
                return map_texts(self.text, event)
            # Programs read these values, so only whole secrets are replaced.
            case Result(value):
                return Result(map_texts(self._whole, value))
            case Step(metrics=metrics) | Evaluated(metrics=metrics) if metrics:
                return dataclasses.replace(event, metrics=map_texts(self._whole, metrics))
        return event

    def _whole(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._labels[found[0]], text) if self._labels else text


def _forms(value: str) -> set[str]:
    """The ways to spell a secret: plain, quoted, and line by line, since output comes a line at a time."""
    lines = {line.strip() for line in value.splitlines() if len(line.strip()) >= _SHORTEST_PART}
    in_a_url = urllib.parse.quote(value, safe="", errors="surrogateescape")
    return {value, repr(value)[1:-1], json.dumps(value)[1:-1], in_a_url, *lines}


def _pieces(text: str) -> Iterator[str]:
    return (text[start : start + SHORTEST_PIECE] for start in range(len(text) - SHORTEST_PIECE + 1))
