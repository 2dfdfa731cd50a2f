"""How many held-out documents are training documents too."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from meshwright.data.corpus import PackedRows
from meshwright.data.digests import digest
from meshwright.storage import Location


def count_overlap(train: list[PackedRows], tests: list[PackedRows], notes: Location) -> int:
    """Compares documents by length and checksum. The count takes a full pass, so it is cached in `notes`."""
    if not (train and tests):
        return 0
    note = notes / digest([rows.name for rows in train], [x.name for x in tests])
    with contextlib.suppress(FileNotFoundError, ValueError):
        return int(note.read_bytes())
    held_out, counts = np.unique(np.concatenate([*_keys(tests)]), return_counts=True)
    is_repeated = np.zeros(len(held_out), bool)
    if len(held_out):
        for keys in _keys(train):
            nearest = np.searchsorted(held_out, keys).clip(max=len(held_out) - 1)
            is_repeated[nearest[held_out[nearest] == keys]] = True
    note.write_whole(str(count := int(counts[is_repeated].sum())))
    return count


def _keys(sources: list[PackedRows]) -> Iterator[np.ndarray]:
    """A key for each document, except the one that `data.eval_fraction` cuts into two different texts."""
    for chunk in itertools.chain.from_iterable(rows.chunks() for rows in sources):
        documents = chunk.table[chunk.is_kept]
        documents = documents[chunk.lengths == documents["length"]]
        yield documents["length"] << 32 | documents["crc"]
