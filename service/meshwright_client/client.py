"""`Client`, which submits, plans and lists jobs and sweeps."""

import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from meshwright.events.texts import encodable
from meshwright_client import messages
from meshwright_client.connection import Connection
from meshwright_client.job import Job
from meshwright_client.plans import Plan
from meshwright_client.search_space import Over, runs_of
from meshwright_client.sweep import Sweep, SweepStatus, sweep_of
from meshwright_client.users import Usage, Users, usage_of
from meshwright_client.values import Cluster, Displaced, JobStatus, KeptLinks
from meshwright_protos.v1 import jobs_pb2 as pb

if TYPE_CHECKING:
    from meshwright.spec import JobSpec

_QUICK_UPLOAD_BYTES = 2**20


class Client:
    """By default it uses MESHWRIGHT_ADDRESS, MESHWRIGHT_TOKEN and MESHWRIGHT_CA, or this machine's service.

    Once the service has answered, `submit`, `watch`, `logs` and `wait` outlast its being away for up to
    `reconnect_seconds`. `notify` gets a sentence when it is lost, and one when it is back.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        ca: str | os.PathLike[str] | None = None,
        reconnect_seconds: float = 3600,
        notify: Callable[[str], None] | None = None,
    ) -> None:
        self._connection = Connection(address, token, ca, reconnect_seconds, notify)
        self.users = Users(self._connection)
        """Lists the users, and for an admin also changes them."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(
        self,
        job: "str | os.PathLike[str] | Mapping[str, Any] | JobSpec",
        overrides: Mapping[str, Any] | None = None,
        *,
        request_id: str | None = None,
        force: bool = False,
    ) -> Job:
        """Submits a job file, a dictionary or a JobSpec.

        `overrides` is like `{"training.steps": 100}`. Paths in a file are relative to it, and all others to
        the working directory. Submitting again with the same `request_id` returns the first job.
        The job's `code` folder is sent with it, and an `entry` may be a function from a module there.
        `force` goes ahead even if the planner says that the job cannot fit.
        """
        from meshwright_client import documents, packing

        document, spec = documents.job_document(job, overrides or {})
        request = pb.SubmitJobRequest(
            spec_json=documents.to_json(document),
            request_id=request_id or uuid.uuid4().hex,
            code=packing.pack_code(spec),
            force=force,
        )
        made = self._upload(lambda stub: stub.SubmitJob, request, len(request.code) > _QUICK_UPLOAD_BYTES)
        displaces = tuple(Displaced(other.id, other.name, other.owner) for other in made.displaces)
        return Job(self._connection, made.id, displaces)

    def submit_sweep(
        self,
        job: "str | os.PathLike[str] | Mapping[str, Any] | JobSpec",
        over: Over,
        overrides: Mapping[str, Any] | None = None,
        *,
        random: int | None = None,
        seed: int = 0,
        halving: bool = False,
        request_id: str | None = None,
        force: bool = False,
    ) -> Sweep:
        """Submits a run of the job for each combination in `over`, such as `{"training.seed": [1, 2, 3]}`.

        A key may also have a `Range`. With `random`, so many combinations are drawn, which `seed` decides.
        With `halving`, poor runs stop early. The other arguments are those of `submit`.
        """
        from meshwright_client import documents, packing

        runs = [
            documents.anchor_overrides(documents.with_named_chip(run)) for run in runs_of(over, random, seed)
        ]
        document, spec = documents.job_document(job, overrides or {}, runs[0])
        request = pb.SubmitSweepRequest(
            spec_json=documents.to_json(document),
            runs_json=map(documents.to_json, runs),
            halving=halving,
            request_id=request_id or uuid.uuid4().hex,
            code=packing.pack_code(spec),
            force=force,
        )
        return self.sweep(self._upload(lambda stub: stub.SubmitSweep, request, may_be_slow=True).id)

    def plan(
        self,
        job: "str | os.PathLike[str] | Mapping[str, Any] | JobSpec",
        overrides: Mapping[str, Any] | None = None,
        *,
        compile: bool = False,
    ) -> Plan:
        """How a job would run, on chips that the cluster need not have. It takes what `submit` does.

        A job that cannot fit gives a plan too, with `fits` false. `compile` adds the compiler's figures.
        """
        from meshwright_client import documents, packing

        document, spec = documents.job_document(job, overrides or {})
        request = pb.PlanJobRequest(
            spec_json=documents.to_json(document), code=packing.pack_code(spec), compile=compile
        )
        # The service has a deadline of its own.
        return messages.plan_of(self._connection.call(lambda stub: stub.PlanJob, request, timeout=None))

    def job(self, id: str) -> Job:
        """A handle on a job. Making one asks the service nothing."""
        return Job(self._connection, id)

    def jobs(
        self,
        *,
        owner: str = "",
        tags: Iterable[str] = (),
        sweep: str = "",
        loss_below: float | None = None,
        sort: str = "newest",
    ) -> Iterator[JobStatus]:
        """Every job, or only those of an `owner`, with all of `tags`, of a `sweep` or with a lower best loss.

        `sort` is "newest", "best_eval_loss", "owner", "tags" or "name".
        """
        request = pb.ListJobsRequest(
            owner=encodable(owner),
            tags=map(encodable, [tags] if isinstance(tags, str) else tags),
            sweep=encodable(sweep),
            loss_below=loss_below,
            sort=encodable(sort),
        )
        for page in self._connection.pages(lambda stub: stub.ListJobs, request):
            yield from map(messages.status_of, page.jobs)

    def sweep(self, id: str) -> Sweep:
        """A handle on a sweep. Making one asks the service nothing."""
        return Sweep(self._connection, id)

    def sweeps(self) -> Iterator[SweepStatus]:
        """Every sweep, newest first, each with only its best run."""
        for page in self._connection.pages(lambda stub: stub.ListSweeps, pb.ListSweepsRequest()):
            yield from map(sweep_of, page.sweeps)

    def usage(self, days: float | None = None) -> Usage:
        """Chip-hours and goodput by user and by tag, over the last 30 days by default."""
        return usage_of(self._connection.call(lambda stub: stub.GetUsage, pb.GetUsageRequest(days=days)))

    def cluster(self, *, timeout: float = 60.0) -> Cluster:
        cluster = self._connection.call(lambda stub: stub.GetCluster, pb.GetClusterRequest(), timeout=timeout)
        nodes, links = map(messages.node_of, cluster.nodes), map(messages.link_of, cluster.links)
        return Cluster(tuple(nodes), cluster.can_grow, tuple(links))

    def keep_links(self, check: str) -> KeptLinks:
        """Makes the service plan later jobs with the links that the job `check` measured."""
        request = pb.KeepLinksRequest(check=check)
        kept = self._connection.call(lambda stub: stub.KeepLinks, request, patience=math.inf)
        return KeptLinks(tuple(map(messages.link_of, kept.links)), tuple(kept.notes))

    def forget_links(self, check: str) -> int:
        """Forgets the rates that the job `check` measured, or with "all" every one. Returns how many."""
        request = pb.ForgetLinksRequest(check=check)
        return self._connection.call(lambda stub: stub.ForgetLinks, request, repeatable=False).count

    def _upload(self, method: Callable[[Any], Any], request: object, may_be_slow: bool) -> Any:
        if not self._connection.has_answered:
            # After this, a broken connection may mean that the job was made, so the call is repeated.
            self._connection.call(lambda stub: stub.ListJobs, pb.ListJobsRequest(page_size=1))
        # A large folder may take any time on a slow link, and pings notice one that is dead.
        deadline = {"timeout": None} if may_be_slow else {}
        return self._connection.call(method, request, True, patience=math.inf, **deadline)
