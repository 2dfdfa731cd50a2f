"""Short names for the held-out sources, as in the metric `eval_loss.NAME`."""

import re
from collections.abc import Sequence

from meshwright.spec.data import SourceSpec

_LONGEST = 80


def source_names(sources: Sequence[SourceSpec]) -> list[str]:
    """Each is its file's or folder's name, with its subset and split. So it stays if the files move.

    Sources that would share a name get as many of their folders as tell them apart, or else a number.
    """
    names = [_name(source, 1) for source in sources]
    for depth in range(2, 1 + max((source.path.count("/") for source in sources), default=0)):
        longer = [_name(source, depth) for source in sources]
        for name in sorted(set(names)):
            twins = [index for index, other in enumerate(names) if other == name]
            if len({longer[index] for index in twins}) > 1:
                for index in twins:
                    names[index] = longer[index]
    return [name if names.count(name) == 1 else f"{name}.{number}" for number, name in enumerate(names, 1)]


def _name(source: SourceSpec, depth: int) -> str:
    *folders, last = source.path.removeprefix("builtin:").rstrip("/").split("/")
    stem = re.sub(r"(?<=.)(\.[A-Za-z][A-Za-z0-9]*)+$", "", last)
    parts = [part for part in map(_word, (*folders, stem)) if part][-depth:]
    return "_".join([*parts, *(_word(x) for x in (source.subset, source.split) if x)])[-_LONGEST:] or "source"


def _word(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text).strip("_-")
