"""The `Jobs` service. `guard` checks the token, and turns what is raised here into a status."""

from collections.abc import AsyncIterator
from typing import Any

from meshwright.spec import InputError
from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_protos.v1 import jobs_pb2_grpc
from meshwright_service.api import messages
from meshwright_service.api.plans import plan_message
from meshwright_service.jobs import Jobs
from meshwright_service.store import EVERY_RANK, Mark

_LARGEST_PAGE = 1000
_USUAL_PAGE_OF_JOBS = 100
_LARGEST_PAGE_OF_SAMPLES = 4
"""So many fit in the 4 MiB that a gRPC client takes by default."""


class JobsServicer(jobs_pb2_grpc.JobsServicer):
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Any) -> pb.Job:
        return messages.job_message(
            await self._jobs.submit(request.spec_json, request.request_id, request.code, request.force)
        )

    async def GetJob(self, request: pb.GetJobRequest, context: Any) -> pb.Job:
        job = await self._jobs.get(request.id)
        return messages.job_message(job, result=self._jobs.result(job))

    async def ListJobs(self, request: pb.ListJobsRequest, context: Any) -> pb.ListJobsResponse:
        size = _page_size(request.page_size, _USUAL_PAGE_OF_JOBS)
        jobs, following = self._jobs.page(_position(request.page_token), size)
        return pb.ListJobsResponse(
            jobs=[messages.job_message(job, with_spec=False) for job in jobs],
            next_page_token="" if following is None else str(following),
        )

    async def WatchJob(self, request: pb.WatchJobRequest, context: Any) -> AsyncIterator[pb.JobEvent]:
        async for entry in self._jobs.history(request.id, request.cursor, follow=True, output=request.output):
            yield messages.event_message(entry)

    async def StreamLogs(self, request: pb.StreamLogsRequest, context: Any) -> AsyncIterator[pb.LogLine]:
        async for entry in self._jobs.logs(request.id, request.cursor, request.follow):
            is_of_rank = not request.HasField("rank") or entry.rank in (request.rank, EVERY_RANK)
            if is_of_rank and (request.marks or not isinstance(entry.event, Mark)):
                yield messages.log_message(entry, request.rank)

    async def GetMetrics(self, request: pb.GetMetricsRequest, context: Any) -> pb.GetMetricsResponse:
        size = _page_size(request.page_size, _LARGEST_PAGE)
        steps = self._jobs.metrics(request.id, _position(request.page_token) or 0, size + 1)
        initial = None if request.page_token else await self._jobs.initial_evaluation(request.id)
        return pb.GetMetricsResponse(
            initial=messages.evaluated_message(initial) if initial else None,
            steps=map(messages.step_message, steps[:size]),
            next_page_token=str(steps[size - 1].step) if len(steps) > size else "",
        )

    async def GetSamples(self, request: pb.GetSamplesRequest, context: Any) -> pb.GetSamplesResponse:
        size = min(_page_size(request.page_size, _LARGEST_PAGE), _LARGEST_PAGE_OF_SAMPLES)
        found = await self._jobs.samples(request.id, _position(request.page_token) or 0, size + 1)
        return pb.GetSamplesResponse(
            samples=map(messages.sampled_message, found[:size]),
            next_page_token=str(found[size].step) if len(found) > size else "",
        )

    async def GetExpertLoads(
        self, request: pb.GetExpertLoadsRequest, context: Any
    ) -> pb.GetExpertLoadsResponse:
        loads = await self._jobs.expert_loads(request.id)
        return pb.GetExpertLoadsResponse(loads=messages.loads_message(loads) if loads else None)

    async def StopJob(self, request: pb.StopJobRequest, context: Any) -> pb.Job:
        self._jobs.stop(request.id, request.now)
        return messages.job_message(await self._jobs.get(request.id))

    async def ResumeJob(self, request: pb.ResumeJobRequest, context: Any) -> pb.ResumeJobResponse:
        step = request.step if request.HasField("step") else None
        job, notes = await self._jobs.resume(request.id, step, request.overrides_json, request.force)
        return pb.ResumeJobResponse(job=messages.job_message(job), notes=notes)

    async def DeleteJob(self, request: pb.DeleteJobRequest, context: Any) -> pb.DeleteJobResponse:
        return pb.DeleteJobResponse(checkpoints=await self._jobs.delete(request.id, request.checkpoints))

    async def ListCheckpoints(
        self, request: pb.ListCheckpointsRequest, context: Any
    ) -> pb.ListCheckpointsResponse:
        found = await self._jobs.checkpoints(request.id, request.verify)
        return pb.ListCheckpointsResponse(checkpoints=map(messages.checkpoint_message, found))

    async def PlanJob(self, request: pb.PlanJobRequest, context: Any) -> pb.Plan:
        return plan_message(await self._jobs.plan(request.spec_json, request.code, request.compile))

    async def ProfileJob(self, request: pb.ProfileJobRequest, context: Any) -> AsyncIterator[pb.ProfileChunk]:
        async for data in self._jobs.profile(request.id, request.rank, request.seconds):
            yield pb.ProfileChunk(data=data)

    async def GetCluster(self, request: pb.GetClusterRequest, context: Any) -> pb.Cluster:
        nodes, can_grow = self._jobs.cluster()
        links = map(messages.link_message, self._jobs.links())
        return pb.Cluster(nodes=map(messages.node_message, nodes), can_grow=can_grow, links=links)

    async def KeepLinks(self, request: pb.KeepLinksRequest, context: Any) -> pb.KeepLinksResponse:
        links, notes = await self._jobs.keep_links(request.check)
        return pb.KeepLinksResponse(links=map(messages.link_message, links), notes=notes)

    async def ForgetLinks(self, request: pb.ForgetLinksRequest, context: Any) -> pb.ForgetLinksResponse:
        return pb.ForgetLinksResponse(count=self._jobs.forget_links(request.check))


def _page_size(asked: int, usual: int) -> int:
    if asked < 0:
        raise InputError(f"page_size: expected 0 or more, got {asked}.")
    return min(asked or usual, _LARGEST_PAGE)


def _position(token: str) -> int | None:
    if token and not (token.isascii() and token.isdecimal() and len(token) <= 18):
        raise InputError("page_token: use the next_page_token of the page before.")
    return int(token) if token else None
