"""The keys in which specs differ."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from meshwright.spec import Document


def differences(specs: Sequence[Document]) -> dict[str, list[str | None]]:
    """Each spec's value for each such key, or None where it has none."""
    flat = [dict(flattened(spec)) for spec in specs]
    rows = {key: [each.get(key) for each in flat] for values in flat for key in values}
    return {key: row for key, row in rows.items() if len(set(row)) > 1 and key != "name"}


def flattened(section: dict[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{path}{key}.")
        elif isinstance(value, float):
            yield path + key, f"{value:.15g}"
        elif value is not None:
            yield path + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
