"""The `Jobs` service. `guard` checks the token, and turns what is raised here into a status."""

from collections.abc import AsyncIterator
from typing import Any

from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_protos.v1 import jobs_pb2_grpc
from meshwright_service.api import messages, team_messages
from meshwright_service.api.callers import caller_of
from meshwright_service.api.paging import LARGEST_PAGE, page_size, page_token, position
from meshwright_service.api.plans import plan_message
from meshwright_service.jobs import Operations, Principal
from meshwright_service.jobs.usage import USUAL_DAYS
from meshwright_service.store import EVERY_RANK, WAITING, Mark, Selection

_USUAL_PAGE = 100
_PAGE_OF_SWEEPS = 50
_LARGEST_PAGE_OF_SAMPLES = 4
"""So many fit in the 4 MiB that a gRPC client takes by default."""


class JobsServicer(jobs_pb2_grpc.JobsServicer):
    def __init__(self, operations: Operations) -> None:
        self._jobs, self._sweeps, self._users = operations.jobs, operations.sweeps, operations.users

    def _caller(self, context: Any) -> Principal:
        return caller_of(self._users, context.invocation_metadata())

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Any) -> pb.Job:
        caller = self._caller(context)
        job = await self._jobs.submit(
            caller, request.spec_json, request.request_id, request.code, request.force
        )
        message = messages.job_message(job)
        for other in await self._jobs.displaced_by(caller, job):
            message.displaces.add(id=other.id, name=other.name, owner=other.owner)
        return message

    async def GetJob(self, request: pb.GetJobRequest, context: Any) -> pb.Job:
        caller = self._caller(context)
        job = await self._jobs.get(caller, request.id)
        waits = await self._jobs.waits(caller) if job.state in WAITING else {}
        return messages.job_message(job, result=self._jobs.result(caller, job), wait=waits.get(job.id))

    async def ListJobs(self, request: pb.ListJobsRequest, context: Any) -> pb.ListJobsResponse:
        caller, size = self._caller(context), page_size(request.page_size, _USUAL_PAGE)
        selection = Selection(
            owner=request.owner,
            tags=tuple(request.tags),
            sweep=request.sweep,
            loss_below=request.loss_below if request.HasField("loss_below") else None,
            sort=request.sort or "newest",
        )
        jobs, following = await self._jobs.page(caller, selection, position(request.page_token), size)
        waits = await self._jobs.waits(caller) if any(job.state in WAITING for job in jobs) else {}
        return pb.ListJobsResponse(
            jobs=[messages.job_message(job, with_spec=False, wait=waits.get(job.id)) for job in jobs],
            next_page_token=page_token(following),
        )

    async def WatchJob(self, request: pb.WatchJobRequest, context: Any) -> AsyncIterator[pb.JobEvent]:
        async for entry in self._jobs.history(
            self._caller(context), request.id, request.cursor, follow=True, output=request.output
        ):
            yield messages.event_message(entry)

    async def StreamLogs(self, request: pb.StreamLogsRequest, context: Any) -> AsyncIterator[pb.LogLine]:
        async for entry in self._jobs.logs(self._caller(context), request.id, request.cursor, request.follow):
            is_of_rank = not request.HasField("rank") or entry.rank in (request.rank, EVERY_RANK)
            if is_of_rank and (request.marks or not isinstance(entry.event, Mark)):
                yield messages.log_message(entry, request.rank)

    async def GetMetrics(self, request: pb.GetMetricsRequest, context: Any) -> pb.GetMetricsResponse:
        size = page_size(request.page_size, LARGEST_PAGE)
        steps = self._jobs.metrics(
            self._caller(context), request.id, position(request.page_token) or 0, size + 1
        )
        initial = (
            None
            if request.page_token
            else await self._jobs.initial_evaluation(self._caller(context), request.id)
        )
        return pb.GetMetricsResponse(
            initial=messages.evaluated_message(initial) if initial else None,
            steps=map(messages.step_message, steps[:size]),
            next_page_token=str(steps[size - 1].step) if len(steps) > size else "",
        )

    async def GetSamples(self, request: pb.GetSamplesRequest, context: Any) -> pb.GetSamplesResponse:
        size = page_size(request.page_size, _LARGEST_PAGE_OF_SAMPLES, _LARGEST_PAGE_OF_SAMPLES)
        found = await self._jobs.samples(
            self._caller(context), request.id, position(request.page_token) or 0, size + 1
        )
        return pb.GetSamplesResponse(
            samples=map(messages.sampled_message, found[:size]),
            next_page_token=str(found[size].step) if len(found) > size else "",
        )

    async def GetScored(self, request: pb.GetScoredRequest, context: Any) -> pb.GetScoredResponse:
        size = page_size(request.page_size, _LARGEST_PAGE_OF_SAMPLES, _LARGEST_PAGE_OF_SAMPLES)
        found = await self._jobs.scored(
            self._caller(context), request.id, position(request.page_token) or 0, size + 1
        )
        return pb.GetScoredResponse(
            steps=map(messages.scored_message, found[:size]),
            next_page_token=str(found[size].step) if len(found) > size else "",
        )

    async def GetExpertLoads(
        self, request: pb.GetExpertLoadsRequest, context: Any
    ) -> pb.GetExpertLoadsResponse:
        loads = await self._jobs.expert_loads(self._caller(context), request.id)
        return pb.GetExpertLoadsResponse(loads=messages.loads_message(loads) if loads else None)

    async def StopJob(self, request: pb.StopJobRequest, context: Any) -> pb.Job:
        self._jobs.stop(self._caller(context), request.id, request.now)
        return messages.job_message(await self._jobs.get(self._caller(context), request.id))

    async def ResumeJob(self, request: pb.ResumeJobRequest, context: Any) -> pb.ResumeJobResponse:
        step = request.step if request.HasField("step") else None
        job, notes = await self._jobs.resume(
            self._caller(context), request.id, step, request.overrides_json, request.force
        )
        return pb.ResumeJobResponse(job=messages.job_message(job), notes=notes)

    async def DeleteJob(self, request: pb.DeleteJobRequest, context: Any) -> pb.DeleteJobResponse:
        return pb.DeleteJobResponse(
            checkpoints=await self._jobs.delete(self._caller(context), request.id, request.checkpoints)
        )

    async def ListCheckpoints(
        self, request: pb.ListCheckpointsRequest, context: Any
    ) -> pb.ListCheckpointsResponse:
        found = await self._jobs.checkpoints(self._caller(context), request.id, request.verify)
        return pb.ListCheckpointsResponse(checkpoints=map(messages.checkpoint_message, found))

    async def PlanJob(self, request: pb.PlanJobRequest, context: Any) -> pb.Plan:
        return plan_message(
            await self._jobs.plan(self._caller(context), request.spec_json, request.code, request.compile)
        )

    async def ProfileJob(self, request: pb.ProfileJobRequest, context: Any) -> AsyncIterator[pb.ProfileChunk]:
        async for data in self._jobs.profile(
            self._caller(context), request.id, request.rank, request.seconds
        ):
            yield pb.ProfileChunk(data=data)

    async def GetCluster(self, request: pb.GetClusterRequest, context: Any) -> pb.Cluster:
        nodes, can_grow = self._jobs.cluster(self._caller(context))
        links = map(messages.link_message, self._jobs.links(self._caller(context)))
        return pb.Cluster(nodes=map(messages.node_message, nodes), can_grow=can_grow, links=links)

    async def KeepLinks(self, request: pb.KeepLinksRequest, context: Any) -> pb.KeepLinksResponse:
        links, notes = await self._jobs.keep_links(self._caller(context), request.check)
        return pb.KeepLinksResponse(links=map(messages.link_message, links), notes=notes)

    async def ForgetLinks(self, request: pb.ForgetLinksRequest, context: Any) -> pb.ForgetLinksResponse:
        return pb.ForgetLinksResponse(count=self._jobs.forget_links(self._caller(context), request.check))

    async def SubmitSweep(self, request: pb.SubmitSweepRequest, context: Any) -> pb.Sweep:
        ranking = await self._sweeps.submit(
            self._caller(context),
            request.spec_json,
            list(request.runs_json),
            request.halving,
            request.request_id,
            request.code,
            request.force,
        )
        return team_messages.sweep_message(ranking)

    async def GetSweep(self, request: pb.GetSweepRequest, context: Any) -> pb.Sweep:
        return team_messages.sweep_message(await self._sweeps.get(self._caller(context), request.id))

    async def ListSweeps(self, request: pb.ListSweepsRequest, context: Any) -> pb.ListSweepsResponse:
        size = page_size(request.page_size, _PAGE_OF_SWEEPS, _PAGE_OF_SWEEPS)
        found, following = await self._sweeps.page(self._caller(context), position(request.page_token), size)
        sweeps = [team_messages.sweep_message(ranking, most_runs=1) for ranking in found]
        return pb.ListSweepsResponse(sweeps=sweeps, next_page_token=page_token(following))

    async def StopSweep(self, request: pb.StopSweepRequest, context: Any) -> pb.Sweep:
        self._sweeps.stop(caller := self._caller(context), request.id, request.now)
        return team_messages.sweep_message(await self._sweeps.get(caller, request.id))

    async def ResumeSweep(self, request: pb.ResumeSweepRequest, context: Any) -> pb.ResumeSweepResponse:
        notes = await self._sweeps.resume(caller := self._caller(context), request.id)
        sweep = team_messages.sweep_message(await self._sweeps.get(caller, request.id))
        return pb.ResumeSweepResponse(sweep=sweep, notes=notes)

    async def DeleteSweep(self, request: pb.DeleteSweepRequest, context: Any) -> pb.DeleteJobResponse:
        count = await self._sweeps.delete(self._caller(context), request.id, request.checkpoints)
        return pb.DeleteJobResponse(checkpoints=count)

    async def GetUsage(self, request: pb.GetUsageRequest, context: Any) -> pb.Usage:
        days = request.days if request.HasField("days") else USUAL_DAYS
        return team_messages.usage_message(await self._jobs.usage(self._caller(context), days))

    async def ListUsers(self, request: pb.ListUsersRequest, context: Any) -> pb.ListUsersResponse:
        return pb.ListUsersResponse(
            users=map(team_messages.user_message, self._users.list(self._caller(context)))
        )

    async def AddUser(self, request: pb.AddUserRequest, context: Any) -> pb.User:
        changes = team_messages.changes_of(request.settings)
        return team_messages.user_message(self._users.add(self._caller(context), request.name, changes))

    async def SetUser(self, request: pb.SetUserRequest, context: Any) -> pb.User:
        changes = team_messages.changes_of(request.settings, request.new_token, request.revoke_token)
        return team_messages.user_message(self._users.set(self._caller(context), request.name, changes))

    async def RemoveUser(self, request: pb.RemoveUserRequest, context: Any) -> pb.RemoveUserResponse:
        return pb.RemoveUserResponse(live_jobs=self._users.remove(self._caller(context), request.name))

    async def ListActions(self, request: pb.ListActionsRequest, context: Any) -> pb.ListActionsResponse:
        size, before = page_size(request.page_size, _USUAL_PAGE), position(request.page_token)
        found = await self._users.actions(
            self._caller(context), request.user, request.subject, before, size + 1
        )
        return pb.ListActionsResponse(
            actions=map(team_messages.action_message, found[:size]),
            next_page_token=page_token(found[size - 1].number if len(found) > size else None),
        )
