"""Working on many files at once, since most of the time goes in waiting for each."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_parallel(work: Callable[[_Item], _Result], items: Iterable[_Item], threads: int = 16) -> list[_Result]:
    """Maps `work` over `items` in threads. After an error, the items that have not begun are dropped."""
    with ThreadPoolExecutor(threads, thread_name_prefix="storage") as pool:
        return list(pool.map(work, items))
