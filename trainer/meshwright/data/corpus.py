"""A corpus: the documents of a set of files, tokenized and packed into rows in the data cache."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from meshwright.data.cache_files import FORMAT, Entry
from meshwright.data.cached_rows import CachedRows, Source
from meshwright.data.digests import content_digests, digest
from meshwright.data.eviction import keep_to_limit
from meshwright.data.files import DataFile
from meshwright.data.index import write_index
from meshwright.data.leases import Origin, holder_of
from meshwright.data.selection import CUT_SHORT, Chunk, Selection, chunks_of, prompted_tables
from meshwright.data.tokenizing import Share, fill_cache
from meshwright.data.work_units import Settings, units_of
from meshwright.hub.datasets import HubPath
from meshwright.hub.tokenizer import Tokenizer
from meshwright.storage import Location, StorageError
from meshwright.storage.threads import in_parallel


class PackedRows(CachedRows):
    def __init__(self, index: Entry, folder: Location, selection: Selection, label: str) -> None:
        self._selection = selection
        self.name, self.label = index.path.name, label
        self.facts = facts = index.header
        listed = json.loads(index.path.read_range(facts["parts"], facts["bytes"] - facts["parts"]))
        self.parts = [(folder / name, np.dtype(dtype)) for name, dtype in listed]
        self.source = Source(index, self.parts)
        super().__init__([self.source], selection.length)

    @property
    def fingerprint(self) -> str:
        """Identifies the tokens. It does not depend on the files' location, format or division."""
        tokens, documents = self.facts["tokens"], self.facts["documents"]
        size = f"{tokens:,} tokens in {documents:,} {self.records[:-1] if documents == 1 else self.records}"
        return f"{size} (hash {self.facts['fingerprint']})"

    @property
    def counted(self) -> int:
        """What the loss is a mean over: the targets of documents, or the pairs or prompts."""
        return self.facts["targets" if self.records == "documents" else "kept"]

    @property
    def losses(self) -> str:
        """Sentences for the user on skipped and truncated records, and any other remarks."""
        counts = dict(self.facts["skipped"])
        cut = counts.pop(CUT_SHORT, 0)
        skipped = ", ".join(f"{count:,} {why}" for why, count in counts.items())
        sentences = [f"Records skipped: {skipped}."] if skipped else []
        if cut:
            sentences.append(f"Records cut short at data.sequence_length: {cut:,}.")
        return " ".join(sentences + [f"{what}: {count:,}." for what, count in self.facts["remarks"].items()])

    def chunks(self) -> Iterator[Chunk]:
        """Yields the corpus's documents in chunks, in the order of the files."""
        return chunks_of(in_parallel(lambda part: _written(part[0]), self.parts), self._selection)


class Corpus:
    def __init__(
        self,
        key: str,
        label: str,
        files: Sequence[DataFile],
        tokenizer: Tokenizer,
        vocab_size: int,
        cache: Location,
    ) -> None:
        self._label, self._files, self._root = label, files, cache / FORMAT
        self._settings = Settings(key, tokenizer, vocab_size, self._root / "parts")
        contents = content_digests(files, self._root / "digests")
        self._digests = [self._settings.digest_of(*pair) for pair in zip(files, contents, strict=True)]
        self._key, self._holder = digest(self._digests), holder_of(self._root)
        self._holder.want(self._key, Origin(label, any(isinstance(file.path, HubPath) for file in files)))

    def tokenize(self, share: Share) -> list[str]:
        """Tokenizes whatever the cache lacks, and returns the names of the corpus's parts."""
        units = units_of(self._settings, self._files, self._digests)
        names = [unit.name for unit in units]
        self._holder.hold(self._key, (f"{FORMAT}/parts/{name}" for name in names))
        if not (share.only_helps or set(names) <= set(self._settings.folder.names())):
            keep_to_limit(self._root)
        fill_cache(self._settings, units, share)
        return names

    def longest_answered(self, share: Share) -> int:
        """The length in tokens of the longest chat or prompt-completion pair, or 0 if there is none."""
        if all(file.format in ("text", "npy", "bin") for file in self._files):
            return 0
        return max(part.header["longest"] for part in self._parts(share))

    def longest_prompted(self, share: Share, positions: int | None) -> int:
        """The length in tokens of the longest pair or prompt that needs no more than `positions`."""
        tables = (table for part in self._parts(share) for table in prompted_tables(part))
        lengths = (table["length"][table["reach"] <= (positions or np.inf)] for table in tables)
        return max((int(each.max(initial=0)) for each in lengths), default=0)

    def rows(self, selection: Selection, share: Share) -> PackedRows:
        """Opens the packed rows, after tokenizing and indexing whatever the cache lacks."""
        path, folder = self._root / "rows" / digest(self._digests, selection.key), self._settings.folder
        # Lease the files before checking that they exist, or they could be evicted just after the check.
        self._holder.hold(self._key, [f"{FORMAT}/rows/{path.name}"])
        if index := Entry.open(path):
            rows = PackedRows(index, folder, selection, self._label)
            self._holder.hold(self._key, (f"{FORMAT}/parts/{part.name}" for part, _ in rows.parts))
            if {part.name for part, _ in rows.parts} <= set(folder.names()):
                return rows
        write_index(path, self._parts(share), selection, self._settings.tokenizer)
        keep_to_limit(self._root)
        return PackedRows(_written(path), folder, selection, self._label)

    def _parts(self, share: Share) -> list[Entry]:
        return in_parallel(lambda name: _written(self._settings.folder / name), self.tokenize(share))


def _written(path: Location) -> Entry:
    if (entry := Entry.open(path)) is None:
        raise StorageError(f"data.cache: {path} was written, and cannot be read.")
    return entry
