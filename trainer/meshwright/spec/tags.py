"""The `tags` key."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

MOST_TAGS = 20

_TAG = re.compile(r"\w[\w.:/+=-]{0,63}")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _words(tags: tuple[str, ...]) -> tuple[str, ...] | None:
    for tag in tags:
        if not _TAG.fullmatch(tag):
            raise ValueError(
                f"{tag[:80]!r} is not one word of up to 64 letters, digits and . : / + = - _ that begins "
                "with a letter or digit. For several tags, use a list such as [vision, baseline]"
            )
    return tuple(dict.fromkeys(tags)) or None


Tags = Annotated[
    tuple[str, ...], Field(max_length=MOST_TAGS), BeforeValidator(_as_list), AfterValidator(_words)
]
