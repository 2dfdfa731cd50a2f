"""The pairs and the prompts on which both sides are timed."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

Record = dict[str, Any]

LONGEST_PROMPT = 72
"""In tokens, of those that `prompts` gives."""

_READERS = [
    "a child of six",
    "a visitor who has never left the city and has only read about such things",
    "a busy colleague, who will read it on a phone between two meetings and has no time for details",
    "the readers of a small town's newspaper",
]
_SUBJECTS = ["a glacier", "a lighthouse", "an orchard", "a telescope", "a beehive", "a volcano", "a harbour"]
_SUBJECTS += ["a windmill", "a coral reef", "a violin", "a desert", "a steam engine", "a comet", "a library"]


def write(path: Path, records: list[Record]) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def _said(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def pairs(text: str, count: int) -> list[Record]:
    """Cut from `text`. With the chat template, the prompt is about 60% of each side's tokens."""
    draw = random.Random(0)

    def cut(role: str, least: int, most: int) -> list[dict[str, str]]:
        start = draw.randrange(len(text) - most)
        return _said(role, text[start : start + draw.randint(least, most)].strip() or "?")

    return [
        {"prompt": cut("user", 60, 440)}
        | {side: cut("assistant", 80, 380) for side in ("chosen", "rejected")}
        for _ in range(count)
    ]


def prompts(count: int) -> list[Record]:
    """They ask for a short answer, so that the model ends most answers by itself."""
    asked = [
        f"I am writing for {reader}. Tell me in one short sentence what {subject} is."
        for reader, subject in itertools.product(_READERS, _SUBJECTS)
    ]
    random.Random(0).shuffle(asked)
    return [{"prompt": _said("user", text)} for text in itertools.islice(itertools.cycle(asked), count)]
