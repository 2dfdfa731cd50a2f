"""A handle on one job."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from meshwright.events import Evaluated, ExpertLoads, Sampled, Scored, Step
from meshwright.events.texts import encodable
from meshwright_client import messages
from meshwright_client.connection import Connection
from meshwright_client.discovery import input_error
from meshwright_client.polling import until_ended
from meshwright_client.values import Checkpoint, Displaced, JobEvent, JobStatus, LogLine, Resumed
from meshwright_protos.v1 import jobs_pb2 as pb


class JobError(Exception):
    """A job has no result, because it failed or was stopped. `status` says how it ended."""

    def __init__(self, status: JobStatus) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        status = self.status
        return f"Job {status.id} {status.state}. {status.reason or ''}\n{status.traceback or ''}".strip()


class Job:
    """Get one from `Client.submit` or `Client.job`."""

    def __init__(self, connection: Connection, id: str, displaces: tuple[Displaced, ...] = ()) -> None:
        self._call, self._stream = connection.call, connection.stream
        self._stream_once, self._pages = connection.stream_once, connection.pages
        self.id = encodable(id)
        self.displaces = displaces
        """From `Client.submit`: the running jobs that this one would displace, as of then."""

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self, *, reconnect: bool = False) -> JobStatus:
        """With `reconnect`, it waits for a service that is away, as `wait` does."""
        return self._status(math.inf if reconnect else 0)

    def spec(self) -> dict[str, Any]:
        """The job with every choice that has been made so far."""
        return json.loads(self._call(lambda stub: stub.GetJob, pb.GetJobRequest(id=self.id)).spec_json)

    def watch(self, *, output: bool = False) -> Iterator[JobEvent]:
        """All that has happened to the job, and then what happens, until it has ended.

        With `output`, each line that rank 0 prints comes too, as a `LogLine`.
        """
        for message in self._stream(
            lambda stub: stub.WatchJob, pb.WatchJobRequest(id=self.id, output=output)
        ):
            if (event := messages.event_of(message)) is not None:
                yield event

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns once the job has ended, however it did. Raises TimeoutError after `timeout` seconds."""
        return until_ended(f"Job {self.id}", self._status, timeout)

    def result(self, timeout: float | None = None) -> Any:
        """Waits for what a script returns, or None for another job. Raises JobError unless it succeeds."""
        if (status := self.wait(timeout)).state != "succeeded" or status.reason_code == "resume_refused":
            raise JobError(status)
        return status.result

    def stop(self, *, now: bool = False) -> JobStatus:
        """Asks the job to save a checkpoint and stop, or with `now` just to stop. `wait` for it to do so."""
        return messages.status_of(
            self._call(lambda stub: stub.StopJob, pb.StopJobRequest(id=self.id, now=now))
        )

    def resume(
        self,
        overrides: Mapping[str, Any] | None = None,
        *,
        step: int | Literal["best"] | None = None,
        force: bool = False,
    ) -> Resumed:
        """Goes on from the newest checkpoint, or from the one at `step`, which sets later ones aside.

        `step` may be "best", for the checkpoint with the lowest evaluation loss.
        `force` goes ahead even if the planner says that the job cannot fit. If the workers refuse it,
        the job ends as it was before, with a `reason` that says why.
        """
        request = pb.ResumeJobRequest(id=self.id, step=self._best() if step == "best" else step, force=force)
        if overrides:
            from meshwright_client import documents

            request.overrides_json = documents.to_json(
                documents.anchor_overrides(documents.with_named_chip(overrides))
            )
        response = self._call(lambda stub: stub.ResumeJob, request, repeatable=False)
        return Resumed(messages.status_of(response.job), tuple(response.notes))

    def delete(self, *, checkpoints: bool = False) -> int:
        """Forgets an ended job. Its checkpoints stay unless `checkpoints`. Returns how many were deleted."""
        request = pb.DeleteJobRequest(id=self.id, checkpoints=checkpoints)
        return self._call(lambda stub: stub.DeleteJob, request, repeatable=False, timeout=None).checkpoints

    def metrics(self) -> list[Step]:
        """One row for each logged step so far, in order."""
        pages = self._pages(lambda stub: stub.GetMetrics, pb.GetMetricsRequest(id=self.id))
        return [messages.step_of(step) for page in pages for step in page.steps]

    def initial_evaluation(self) -> Evaluated | None:
        """The evaluation before the first update, which is no row of `metrics`."""
        page = self._call(lambda stub: stub.GetMetrics, pb.GetMetricsRequest(id=self.id, page_size=1))
        return messages.evaluated_of(page.initial) if page.HasField("initial") else None

    def samples(self) -> list[Sampled]:
        """The answers to `training.sample_prompts` at each evaluation whose answers are kept, in order."""
        pages = self._pages(lambda stub: stub.GetSamples, pb.GetSamplesRequest(id=self.id))
        return [messages.sampled_of(sampled) for page in pages for sampled in page.samples]

    def scored(self) -> list[Scored]:
        """Some of the answers that a `grpo` job scored in each of its newest logged steps, in order."""
        pages = self._pages(lambda stub: stub.GetScored, pb.GetScoredRequest(id=self.id))
        return [messages.scored_of(scored) for page in pages for scored in page.steps]

    def expert_loads(self) -> ExpertLoads | None:
        """The tokens that each expert got in the last logged step. None for a dense model."""
        response = self._call(lambda stub: stub.GetExpertLoads, pb.GetExpertLoadsRequest(id=self.id))
        return messages.loads_of(response.loads) if response.HasField("loads") else None

    def logs(
        self, *, follow: bool = False, rank: int | None = None, marks: bool = False
    ) -> Iterator[LogLine]:
        """What the workers printed. With `follow`, also what they print until the job has ended.

        `marks` adds a line where each attempt starts, and one that says why it ended.
        """
        request = pb.StreamLogsRequest(id=self.id, follow=follow, rank=rank, marks=marks)
        return map(messages.line_of, self._stream(lambda stub: stub.StreamLogs, request))

    def checkpoints(self, *, verify: bool = False) -> list[Checkpoint]:
        """Those that the job can go on from, oldest first. `verify` reads each, and sets its `damage`."""
        request = pb.ListCheckpointsRequest(id=self.id, verify=verify)
        deadline: dict[str, Any] = {"timeout": None} if verify else {}
        response = self._call(lambda stub: stub.ListCheckpoints, request, True, **deadline)
        return list(map(messages.checkpoint_of, response.checkpoints))

    def profile(self, folder: str | os.PathLike[str], *, seconds: float | None = None, rank: int = 0) -> Path:
        """Profiles one worker of the running job, for three steps by default, into XProf's log `folder`.

        Returns the folder in it that holds this profile's files.
        """
        from meshwright_client.profiles import save_profile

        request = pb.ProfileJobRequest(id=self.id, seconds=seconds or 0, rank=rank)
        chunks = self._stream_once(lambda stub: stub.ProfileJob, request)
        return save_profile((chunk.data for chunk in chunks), Path(folder), rank)

    def _best(self) -> int:
        for checkpoint in self.checkpoints():
            if checkpoint.is_best:
                return checkpoint.step
        raise input_error(f"step: job {self.id} has no evaluated checkpoint, so none is best. Give a number.")

    def _status(self, patience: float) -> JobStatus:
        request = pb.GetJobRequest(id=self.id)
        return messages.status_of(self._call(lambda stub: stub.GetJob, request, patience=patience))
