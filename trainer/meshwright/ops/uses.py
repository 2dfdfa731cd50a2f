"""Finds out which kernels a function uses, and at what sizes, while it is traced."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any

_found: ContextVar[list[Any] | None] = ContextVar("uses", default=None)


@contextlib.contextmanager
def noting_uses() -> Iterator[list[Any]]:
    """Yields a list, which gets each different `AttentionSizes` and `LossSizes`."""
    found: list[Any] = []
    token = _found.set(found)
    try:
        yield found
    finally:
        _found.reset(token)


def note_use(sizes: Hashable) -> None:
    if (found := _found.get()) is not None and sizes not in found:
        found.append(sizes)
