"""Specs as rows of dotted keys, and the keys in which they differ."""

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from meshwright.spec import Document

_LONGEST_KEY = 200


def differences(specs: Sequence[Document]) -> dict[str, list[str | None]]:
    """For each key in which the specs differ, each spec's value, or None where it has none."""
    flat = [dict(flattened(spec)) for spec in specs]
    rows = {key: [each.get(key) for each in flat] for values in flat for key in values}
    return {key: row for key, row in rows.items() if len(set(row)) > 1 and key != "name"}


def flattened(section: dict[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    for name, value in section.items():
        key = _shortened(f"{path}{name}")
        if isinstance(value, dict):
            yield from flattened(value, f"{key}.")
        elif isinstance(value, float):
            yield key, f"{value:.15g}"
        elif value is not None:
            yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(key: str) -> str:
    """A section's key is repeated in each of its rows. The checksum keeps shortened keys apart."""
    if len(key) <= _LONGEST_KEY:
        return key
    return f"{key[:80]}…{zlib.crc32(key.encode(errors='backslashreplace')):08x}…{key[-60:]}"
