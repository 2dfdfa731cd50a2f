"""Leases: small files in the data cache that name the corpora a process reads, so that none is evicted.

There are also listings, which name a corpus's files, and markers, which announce an eviction.

Neither buckets nor all shared file systems have locks. So a reader writes its lease and then looks for
markers, and an evictor writes a marker and then reads the leases. One of them sees the other.
All three kinds share a folder, because an NFS client that writes in a folder lists it afresh.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshwright.data.digests import digest
from meshwright.hardware.local import read_system_file
from meshwright.storage import Location
from meshwright.storage.caches import list_files
from meshwright.storage.threads import in_parallel

FOLDER = "leases"
LEASE = re.compile(r"lease-[0-9a-f]{32}")
LISTING = re.compile(r"corpus-([0-9a-f]{32})-[0-9a-f]{32}")
MARKER = re.compile(r"evicting-[0-9a-f]{32}")

LEASE_SECONDS = 3600.0
"""How long a lease holds without being renewed. It allows for outages, and for clocks that differ."""
MARKER_SECONDS = 120.0
"""After this long, an evictor is taken to have been killed."""

_RENEW_SECONDS = 300.0
_POLL_SECONDS = 0.1
_REQUESTS_AT_ONCE = 64


@dataclass(frozen=True)
class Origin:
    label: str
    is_from_hub: bool


@dataclass(frozen=True)
class Lease:
    time: float = 0.0
    """When it was last written."""
    process: str = ""
    """The identity of the process that holds the lease. It is empty once the lease is released."""
    corpora: dict[str, Origin] = field(default_factory=dict)
    """The leased corpora, keyed by the digest of their content and tokenizer."""
    job: str = ""
    """The checkpoint directory of a job that goes on after this process."""
    is_scheduled: bool = False
    """Whether a service runs that job, which may then be waiting for hosts with no process alive."""
    is_finished: bool = False
    """Whether that job has taken its last step."""

    def is_live(self, now: float) -> bool:
        """If the owner is visible in /proc, the lease lasts as long as it runs. Otherwise it expires."""
        scope, _, rest = self.process.partition("/")
        if scope and scope == _scope():
            return _identity(int(rest.partition("/")[0])) == self.process
        return bool(self.process) and now - self.time < LEASE_SECONDS

    @classmethod
    def of(cls, values: Any) -> "Lease":
        """Decodes a lease, and ignores keys that a later version has added."""
        known: dict[str, Any] = {each.name: values[each.name] for each in dataclasses.fields(cls)}
        known["corpora"] = {key: Origin(x["label"], x["is_from_hub"]) for key, x in known["corpora"].items()}
        return cls(**known)


@dataclass(frozen=True)
class Records:
    """A cache's leases and listings, by their files' names."""

    leases: dict[str, Lease] = field(default_factory=dict)
    listings: dict[str, list[str]] = field(default_factory=dict)

    @functools.cached_property
    def _files(self) -> dict[str, set[str]]:
        files: dict[str, set[str]] = {}
        for name, listed in self.listings.items():
            files.setdefault(corpus_of(name), set()).update(listed)
        return files

    def files_of(self, corpora: Iterable[str]) -> set[str]:
        """The files of these corpora, by their paths in the cache, such as `v2/parts/NAME`."""
        return set[str]().union(*(self._files.get(key, ()) for key in corpora))


class LeaseHolder:
    """This process's lease on one cache. A cache that cannot be written is read without one."""

    def __init__(self, root: Location) -> None:
        self._folder, self._lock, self._has_warned = root / FOLDER, threading.Lock(), False
        self._begin()

    def _begin(self) -> None:
        self._name, self._lease, self._written = f"lease-{uuid.uuid4().hex}", Lease(), Lease()
        self._listings: dict[str, list[str]] = {}
        self._seen: set[str] = set()

    def want(self, key: str, origin: Origin) -> None:
        """Adds a corpus to the lease. A mixture adds all before any `hold`, so one write covers them."""
        with self._lock:
            corpora = self._lease.corpora | {key: origin}
            self._lease = dataclasses.replace(self._lease, corpora=corpora, process=_identity(os.getpid()))

    def hold(self, key: str, files: Iterable[str]) -> None:
        """Protects these files from eviction once it returns. Call `want` for the corpus first."""
        listed = sorted(set(files))
        name = f"corpus-{key}-{digest(listed)}"
        self._listings[name] = listed
        with self._lock:
            if self._written.corpora != self._lease.corpora or not self._written.is_live(time.time()):
                if not self._write_lease():
                    return
                self._seen = _names_after_evictions(self._folder)
            if name not in self._seen and self._write(name, listed):
                self._seen = _names_after_evictions(self._folder)

    def own_records(self) -> Records:
        """This process's lease and listings, including any that a full disk kept it from writing."""
        return Records({self._name: dataclasses.replace(self._lease, time=time.time())}, dict(self._listings))

    def reserve_for(self, job: str, is_scheduled: bool) -> None:
        """Keeps the corpora that this process holds, now or later, for `job` after the process has ended."""
        with self._lock:
            self._lease = dataclasses.replace(self._lease, job=job, is_scheduled=is_scheduled)
            self._write_lease()

    def note_finished(self) -> None:
        """Marks the job as finished, so that nothing stays reserved for it once the lease is released."""
        with self._lock:
            self._lease = dataclasses.replace(self._lease, is_finished=True)

    @property
    def is_finished(self) -> bool:
        return self._lease.is_finished

    @contextlib.contextmanager
    def renewing(self) -> Iterator[None]:
        """Renews the lease, and releases it at exit. An error leaves it to expire: the cache may be down."""
        is_over = threading.Event()

        def renew() -> None:
            while not is_over.wait(_RENEW_SECONDS):
                with self._lock:
                    self._write_lease()

        threading.Thread(target=renew, name="lease", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
        with self._lock:
            self._lease = dataclasses.replace(self._lease, process="")
            self._write_lease()  # The released lease stays, to record the last use.
            self._begin()

    def _write_lease(self) -> bool:
        lease = dataclasses.replace(self._lease, time=time.time())
        if not (lease.corpora and self._write(self._name, dataclasses.asdict(lease))):
            return False
        self._written = lease
        return True

    def _write(self, name: str, values: object) -> bool:
        try:
            (self._folder / name).write_whole(json.dumps(values))
        except OSError as error:
            # A cache that is no folder gets an error of its own, when it is read.
            if not (self._has_warned or isinstance(error, NotADirectoryError)):
                problem = f"data.cache: cannot write a lease in {self._folder}: {error.strerror}"
                print(f"{problem}. Others may evict this job's data meanwhile.", file=sys.stderr)
            self._has_warned = True
            return False
        return True


@functools.cache
def holder_of(root: Location) -> LeaseHolder:
    return LeaseHolder(root)


def corpus_of(listing: str) -> str:
    return listing.split("-")[1]


def read_records(root: Location, earlier: Records | None = None) -> Records:
    """Reads all leases, and the listings that `earlier` lacks. Raises `OSError` if one is unreadable."""
    folder, known = root / FOLDER, earlier.listings if earlier else {}

    def read(name: str) -> Any:
        try:
            values = known.get(name) or json.loads((folder / name).read_bytes())
            return Lease.of(values) if LEASE.fullmatch(name) else list(map(str, values))
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise OSError(None, "it is damaged. Delete it", str(folder / name)) from None

    names = [name for name in folder.names() if LEASE.fullmatch(name) or LISTING.fullmatch(name)]
    found = dict(zip(names, in_parallel(read, names, _REQUESTS_AT_ONCE), strict=True))
    return Records(
        {name: each for name, each in found.items() if isinstance(each, Lease)},
        {name: each for name, each in found.items() if isinstance(each, list)},
    )


def _names_after_evictions(folder: Location) -> set[str]:
    """Waits for the evictions in progress, and lists the folder. A later eviction will see the lease."""
    names = set(folder.names())
    if not any(map(MARKER.fullmatch, names)):
        return names
    now, began = time.time(), time.monotonic()
    ages = {each.name: max(now - each.last_used, 0) for each in list_files(folder)}
    while True:
        names, waited = set(folder.names()), time.monotonic() - began
        if all(
            ages[name] + waited > MARKER_SECONDS for name in filter(MARKER.fullmatch, names & ages.keys())
        ):
            return names
        time.sleep(_POLL_SECONDS)


def _identity(pid: int) -> str:
    """Identifies a process uniquely, even if its pid is reused."""
    fields = read_system_file(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()
    started = fields[19] if fields and fields[0] != "Z" else ""
    return f"{_scope()}/{pid}/{started}"


def _scope() -> str:
    """An id that processes share if they see each other in /proc: the same boot, pid namespace and user."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        if os.readlink("/proc/self") == str(os.getpid()):
            return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return ""
