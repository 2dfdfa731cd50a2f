"""`Client`, which submits, plans and lists jobs."""

import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from meshwright_client import messages
from meshwright_client.connection import Connection
from meshwright_client.job import Job
from meshwright_client.plans import Plan
from meshwright_client.values import Cluster, JobStatus, KeptLinks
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
        if not self._connection.has_answered:
            # After this, a broken connection may mean that the job was made, so the call is repeated.
            self._connection.call(lambda stub: stub.ListJobs, pb.ListJobsRequest(page_size=1))
        # A large folder may take any time on a slow link, and pings notice one that is dead.
        deadline = {"timeout": None} if len(request.code) > _QUICK_UPLOAD_BYTES else {}
        made = self._connection.call(
            lambda stub: stub.SubmitJob, request, True, patience=math.inf, **deadline
        )
        return self.job(made.id)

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

    def jobs(self) -> Iterator[JobStatus]:
        """Every job, newest first."""
        request = pb.ListJobsRequest()
        while True:
            page = self._connection.call(lambda stub: stub.ListJobs, request)
            yield from map(messages.status_of, page.jobs)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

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
