"""The checks before a job is stored, which submitting a job or a sweep and resuming have in common."""

import asyncio
import concurrent.futures
import dataclasses
import hashlib
import json
import secrets
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, TypeVar

from meshwright.spec import Document, InputError, JobSpec
from meshwright.storage import StorageRoot
from meshwright.storage.source_check import look_briefly
from meshwright_client.documents import with_chip
from meshwright_service.cluster import Cluster, Relay
from meshwright_service.jobs import admission, checkpoints, destinations
from meshwright_service.jobs.errors import Conflict, Denied, DuplicateRequest
from meshwright_service.jobs.permissions import Principal, check_grant
from meshwright_service.jobs.private_home import PrivateHome
from meshwright_service.scheduler import Demand, lies_in
from meshwright_service.store import FIRST_ADMIN, Job, Recovery, Role, State, StateChange, Store, Update

_Result = TypeVar("_Result")
_LONGEST_REQUEST_ID = 200
# So many, since one that reads a bucket or waits for a mount is gone for long.
_THREADS = 64
_PAUSE_SECONDS = 0.002


@dataclasses.dataclass(frozen=True)
class Request:
    """A submission that may arrive twice."""

    id: str | None
    digest: str

    @classmethod
    def of(cls, caller: Principal, request_id: str, values: Sequence[object], code: bytes) -> "Request":
        """`values` are all that it asks for but its code, as JSON types."""
        if len(request_id) > _LONGEST_REQUEST_ID:
            raise InputError(f"request_id: it may have at most {_LONGEST_REQUEST_ID} characters.")
        digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode())
        digest.update(code)
        # Each user has ids of their own. The padding makes theirs longer than any of the first admin's.
        scope = "" if caller.name == FIRST_ADMIN else caller.name.ljust(_LONGEST_REQUEST_ID)
        return cls(scope + request_id if request_id else None, digest.hexdigest())


class Intake:
    def __init__(self, store: Store, cluster: Cluster, storage: StorageRoot, hosts: Set[str]) -> None:
        """`hosts` are those to which trackers and webhooks may send."""
        self._store, self._cluster, self.storage, self._hosts = store, cluster, storage, hosts
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS, "operations")
        self._user = store.users.even_if_removed
        self._relay = cluster if isinstance(cluster, Relay) else None
        self._home = PrivateHome(store.reports.path.parent, storage)
        self.deleting: dict[str, str] = {}
        """The jobs that are being deleted, each with its directory if its checkpoints go too."""

    async def in_thread(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def on_disk(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs one of `checkpoints.ON_DISK`, in the relay if there is one. Call it in a thread."""
        with checkpoints.as_conflict():
            return self._relay.call(function, *arguments) if self._relay else function(*arguments)

    def check_paths(self, owner: str, spec: JobSpec) -> None:
        if self._guards_home_from(owner):
            self._home.check_spec(spec)

    def check_is_outside_home(self, job: Job) -> None:
        if self._guards_home_from(job.owner):
            self._home.check_directory(job.checkpoint_directory)

    def earlier(self, request: Request) -> str | None:
        """The id of the job or sweep that this request has made already."""
        if not (request.id and (earlier := self._store.request(request.id))):
            return None
        if earlier[1] != request.digest:
            raise DuplicateRequest(
                f"request_id: it made job {earlier[0]}, which has another spec or other code."
            )
        return earlier[0]

    def admit(self, caller: Principal, document: Document, files: Set[str] | None) -> Job:
        """Call it in a thread. `files` are those in the job's code, if it has any."""
        job_id, spec = f"j{secrets.token_hex(5)}", admission.fit(document, self._cluster.capacity())
        self.check_limits(caller, caller.name, spec)
        spec = self.storage.with_default_paths(spec, job_id)
        job = Job(job_id, with_chip(document, spec), spec.document(), "", 0, 0, owner=caller.name)
        return self.located(job, spec, files)

    def check_secrets(self, owner: str, spec: JobSpec) -> None:
        for name in spec.environment.secrets:
            check_grant(self._user(owner), "environment.secrets", name)
        admission.check_secrets(spec)

    def check_limits(self, caller: Principal, owner: str, spec: JobSpec) -> None:
        """An admin who resumes another's job gives it their own priority, but not their secrets."""
        self.check_secrets(owner, spec)
        self.check_paths(owner, spec)
        for key, outlet in destinations.outlets_of(spec):
            destinations.destination_of(key, outlet, self._user(owner), self._hosts)
        if spec.priority > (highest := self._user(caller.name).max_priority):
            raise Denied(
                f"priority: {spec.priority} is above the highest that {caller.name} may take. "
                f"Use {highest} or less."
            )
        quota = self._user(owner).quota
        if spec.script and quota is not None and (chips := Demand.least_of(spec.document()).chips) > quota:
            raise Denied(
                f"resources: the script needs {chips} chips, and the quota of {owner} is {quota}. "
                "A script cannot give chips back, so it never borrows. Ask for fewer."
            )

    def located(self, job: Job, spec: JobSpec, files: Set[str] | None) -> Job:
        """Checks its files, and gives it the real paths of its checkpoints. Call it in a thread."""
        admission.check_code(spec, files, self._cluster.embedded)
        if spec.script:
            return job
        if self._cluster.embedded:
            look_briefly(spec)
        assert spec.checkpoint.directory is not None
        start = spec.checkpoint.start_from
        source = self.on_disk(checkpoints.real_directory, start.path) if start else ""
        directory = self.on_disk(checkpoints.real_directory, spec.checkpoint.directory)
        return dataclasses.replace(job, directory=directory, source=source)

    def check_directory(self, caller: Principal, job: Job, before: str = "") -> None:
        """Call it with no `await` before the job is stored. `before` is a resumed job's directory."""
        is_default = job.spec.get("checkpoint", {}).get("directory") == self.storage.checkpoints_of(job.id)
        if job.directory not in ("", before) and not is_default and caller.role is not Role.ADMIN:
            for path, owner in self._store.directories_around(job.directory):
                if owner != job.owner:
                    raise Denied(
                        f"checkpoint.directory: {owner} keeps checkpoints in {path}. Use a directory apart "
                        "from that one. To go on from one of them, set checkpoint.start_from."
                    )
        for other, directory in self.deleting.items():
            for key, path in (("directory", job.directory), ("start_from.path", job.source)):
                if lies_in(path, directory):
                    raise Conflict(
                        f"checkpoint.{key}: job {other} is being deleted with its checkpoints there."
                    )
        for other, state in self._store.jobs_in(job.directory).items() if job.directory else ():
            if not state.ended:
                raise Conflict(
                    f"checkpoint.directory: job {other} is {state} in {job.directory}. "
                    "Stop that job, or use another directory."
                )

    def first_update(self, job: Job, force: bool, now: float) -> Update:
        update = Update(dataclasses.replace(job, created_at=now, queued_at=now, force=force), now)
        update.set(recovery=Recovery(links=self._store.links()))
        update.add(StateChange(State.PREPARING))
        return update

    async def with_code(self, id: str, code: bytes, request: Request, create: Callable[[], None]) -> str:
        """Stores the code, and then has `create` store what owns it. Returns the id that the request made."""
        is_made = False
        try:
            await in_parts(self._store.add_code(id, code))
            if earlier := self.earlier(request):
                return earlier
            create()
            is_made = True
            return id
        finally:
            if code and not is_made:
                await asyncio.shield(in_parts(self._store.delete_code(id)))

    def _guards_home_from(self, owner: str) -> bool:
        """With a relay, the service opens no job's path, and whoever does cannot get into the home."""
        return self._relay is None and self._user(owner).role is not Role.ADMIN


async def in_parts(parts: Iterator[None]) -> None:
    """A call takes several rounds of the event loop, so each part is followed by a pause for whole calls."""
    for _ in parts:
        await asyncio.sleep(_PAUSE_SECONDS)
