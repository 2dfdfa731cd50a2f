"""Lists the data cache's files with their uses, and evicts those that no job needs."""

import collections
import contextlib
import dataclasses
import functools
import re
import sys
import time
import uuid
from collections.abc import Iterator, Sequence

from meshwright.data.cache_files import ABANDONED_SECONDS, DRAFT, FORMAT
from meshwright.data.leases import (
    FOLDER,
    LEASE_SECONDS,
    MARKER,
    MARKER_SECONDS,
    Lease,
    Records,
    corpus_of,
    holder_of,
    read_records,
)
from meshwright.spec import InputError
from meshwright.storage import CheckpointDirectory, CheckpointError, LocalPath, Location, StorageError
from meshwright.storage.caches import CachedFile, Limit, Use, least_recently_used, list_files, total_bytes

LIMIT = Limit("MESHWRIGHT_DATA_CACHE_GB", default_gb=1000, disk_share=0.25)

RESERVED_SECONDS = 7 * 86_400
"""How long a service's job keeps its data while none of its workers runs."""

_NAME = re.compile(r"[0-9a-f]{32}")
_RECORD_DRAFT = re.compile(r"\.(lease|corpus|evicting)-[0-9a-f-]{32,65}\.[0-9a-f]{32}")
_ENTRIES = (f"{FORMAT}/parts", f"{FORMAT}/rows")
# An earlier release's folders. Its jobs run on through an upgrade with no leases, so only a user clears them.
_OUTDATED = ("v1/parts", "v1/rows", "v1/digests")
# Notes are small, and each saves a restart a pass over the whole corpus or a call to the Hub.
_NOTES = (f"{FORMAT}/digests", f"{FORMAT}/hub", f"{FORMAT}/overlaps")
_FILES_AT_ONCE = 1000
_STRENGTH = (Use.UNUSED, Use.RESERVED, Use.IN_USE).index


def survey(root: Location) -> list[CachedFile]:
    """Lists a cache's files, including those of earlier formats. `root` is the current format's folder."""
    records, listed = _look(root)
    return _with_uses(listed, records)


def keep_to_limit(root: Location) -> None:
    """Evicts unused files until the cache is within its limit. A failure to evict is only printed."""
    limit, own = LIMIT.bytes_at(root), holder_of(root).own_records()
    if not any(lease.corpora for lease in own.leases.values()):
        return
    try:
        (records, listed), evicted = _look(root), []
        listed = [file for file in listed if not file.name.startswith(_OUTDATED)]
        if total_bytes(listed) > limit:
            files = _with_uses(listed, Records(records.leases | own.leases, records.listings | own.listings))
            notes = total_bytes(filter(_is_note, files))
            evicted = least_recently_used([file for file in files if not _is_note(file)], limit - notes)
        _remove(root, evicted, listed, records)
    except OSError as error:
        print(f"data.cache: cannot evict, because of {error.filename}: {error.strerror}.", file=sys.stderr)


def clear(root: Location, also_reserved: bool = False) -> list[CachedFile]:
    """Removes all unused files, and the reserved ones if asked. Returns the files that it removed."""
    records, listed = _look(root)
    uses = {Use.UNUSED, Use.RESERVED} if also_reserved else {Use.UNUSED}
    return _remove(root, [file for file in _with_uses(listed, records) if file.use in uses], listed, records)


def _look(root: Location) -> tuple[Records, list[CachedFile]]:
    """Reads the leases before listing the files, so that the list has every file of a released lease."""
    return read_records(root), [
        dataclasses.replace(file, name=f"{folder}/{file.name}")
        for folder in (*_ENTRIES, *_NOTES, *_OUTDATED)
        for file in list_files(root.parent / folder)
        if _NAME.fullmatch(file.name) or DRAFT.fullmatch(file.name)
    ]


def _is_note(file: CachedFile) -> bool:
    return file.name.startswith(_NOTES)


def _with_uses(files: Sequence[CachedFile], records: Records) -> list[CachedFile]:
    """Adds each file's use and label from the leases. A file with no lease was last used when written."""
    now, found, corpora = time.time(), {file.name: file for file in files}, _corpora(records)
    for corpus in sorted(corpora, key=lambda corpus: corpus.last_used):
        for name in records.files_of([corpus.name]) & found.keys():
            found[name] = _used_too(found[name], corpus)
    strongest = max((corpus.use for corpus in corpora), key=_STRENGTH, default=Use.UNUSED)
    for name, file in found.items():
        if DRAFT.fullmatch(name.rpartition("/")[2]):
            use = Use.IN_USE if now - file.last_used < ABANDONED_SECONDS else Use.UNUSED
            found[name] = dataclasses.replace(file, use=use, label="(being written)")
        elif _is_note(file):
            found[name] = dataclasses.replace(file, use=strongest, label="(notes on files)")
        elif name.startswith(_OUTDATED):
            found[name] = dataclasses.replace(file, use=Use.RESERVED, label="(from an earlier version)")
    return list(found.values())


def _corpora(records: Records) -> list[CachedFile]:
    """The use of each leased corpus, as a `CachedFile` of size 0 that is named by the corpus's key."""
    now, has_checkpoints, found = time.time(), functools.cache(_has_checkpoints), dict[str, CachedFile]()
    for _, lease, is_unfinished in reversed(list(_newest_first(records))):
        is_live = lease.is_live(now)
        for key, origin in lease.corpora.items():
            if is_live:
                use = Use.IN_USE
            elif is_unfinished and _may_be_waiting(lease, now):
                use = Use.RESERVED
            elif is_unfinished and origin.is_from_hub and has_checkpoints(lease.job):
                # A resume needs its other sources, but never the Hub. So the cache may have the only copy.
                use = Use.RESERVED
            else:
                use = Use.UNUSED
            corpus = CachedFile(key, 0, now if is_live else lease.time, use, origin.label)
            found[key] = _used_too(found.get(key, corpus), corpus)
    return list(found.values())


def _used_too(file: CachedFile, later: CachedFile) -> CachedFile:
    use = max(file.use, later.use, key=_STRENGTH)
    return CachedFile(file.name, file.bytes, max(file.last_used, later.last_used), use, later.label)


def _newest_first(records: Records) -> Iterator[tuple[str, Lease, bool]]:
    """Yields each lease's name, the lease, and whether it belongs to a job that is still unfinished."""
    finished = set()
    for name, lease in sorted(records.leases.items(), key=lambda item: -item[1].time):
        if lease.is_finished:
            finished.add(lease.job)
        yield name, lease, bool(lease.job) and lease.job not in finished


def _may_be_waiting(lease: Lease, now: float) -> bool:
    return lease.is_scheduled and now - lease.time < RESERVED_SECONDS


def _has_checkpoints(job: str) -> bool:
    """Also true if this host cannot tell, as when the job's directory is on a disk that it does not see."""
    with contextlib.suppress(OSError, InputError, StorageError, CheckpointError):
        directory = CheckpointDirectory(job)
        if not isinstance(directory.path, LocalPath) or directory.path.parent.is_dir():
            return bool(directory.checkpoints())
    return True


def _remove(
    root: Location, files: Sequence[CachedFile], listed: Sequence[CachedFile], records: Records
) -> list[CachedFile]:
    """Removes `files`, except any leased since `records` was read, and then the obsolete records."""
    removed, folder = list[CachedFile](), root / FOLDER
    for first in range(0, len(files), _FILES_AT_ONCE):
        with _evicting(root, records) as (newest, leased):
            taken = newest.files_of(leased)
            batch = [file for file in files[first : first + _FILES_AT_ONCE] if file.name not in taken]
            root.parent.remove([file.name for file in batch])
        removed += batch
    present = {file.name for file in listed} - {file.name for file in removed}
    # A live lease keeps a listing whose files are yet to be written.
    if empty := [name for name, names in records.listings.items() if present.isdisjoint(names)]:
        with _evicting(root, records) as (_, leased):
            folder.remove([name for name in empty if corpus_of(name) not in leased])
    folder.remove([*_superseded(records, present), *_abandoned(folder)])
    return removed


@contextlib.contextmanager
def _evicting(root: Location, records: Records) -> Iterator[tuple[Records, set[str]]]:
    """Makes new readers wait. Yields the current records, and the corpora that are in use or newly leased."""
    marker, began, now = root / FOLDER / f"evicting-{uuid.uuid4().hex}", time.monotonic(), time.time()
    marker.write_whole("")  # It is empty, so that a full disk has room for it.
    try:
        newest = read_records(root, records)
        if time.monotonic() - began > MARKER_SECONDS / 2:
            raise OSError(None, "reading the leases took too long", str(marker.parent))
        leases = [x for name, x in newest.leases.items() if x != records.leases.get(name) or x.is_live(now)]
        yield newest, {key for lease in leases for key in lease.corpora}
    finally:
        marker.parent.remove([marker.name])


def _superseded(records: Records, present: set[str]) -> list[str]:
    """The names of the ended leases that newer ones make redundant, for the files still `present`."""
    now, names = time.time(), set[str]()
    stored = {corpus_of(name) for name, listed in records.listings.items() if not present.isdisjoint(listed)}
    named, named_for = set[str](), collections.defaultdict[str, set[str]](set)
    for name, lease, is_unfinished in _newest_first(records):
        corpora = lease.corpora.keys() & stored
        may_reserve = _may_be_waiting(lease, now) or any(each.is_from_hub for each in lease.corpora.values())
        covered = named_for[lease.job] if is_unfinished and may_reserve else named
        if corpora <= covered and not lease.is_live(now):
            names.add(name)
        named |= corpora
        named_for[lease.job] |= corpora
    # Keep a job's "finished" lease while any earlier one remains, or that would reserve its data again.
    left = {
        lease.job for name, lease in records.leases.items() if name not in names and not lease.is_finished
    }
    return [name for name in names if not ((lease := records.leases[name]).is_finished and lease.job in left)]


def _abandoned(folder: Location) -> list[str]:
    """The markers and half-written records of processes that were killed."""
    return [
        file.name
        for file in list_files(folder)
        if (MARKER.fullmatch(file.name) or _RECORD_DRAFT.fullmatch(file.name))
        and time.time() - file.last_used > LEASE_SECONDS
    ]
