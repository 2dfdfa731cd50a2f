"""A handle on one sweep."""

import json
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from meshwright.events.texts import encodable
from meshwright_client import messages
from meshwright_client.connection import Connection
from meshwright_client.polling import until_ended
from meshwright_client.values import JobStatus
from meshwright_protos.v1 import jobs_pb2 as pb


@dataclass(frozen=True)
class Run:
    job: JobStatus
    index: int
    """Its place in the order in which the runs were made."""
    values: dict[str, Any]
    """By dotted key, what the sweep set in it."""
    score: float | None


@dataclass(frozen=True)
class SweepStatus:
    id: str
    name: str
    owner: str
    state: str
    """One of "running", "stopping", "stopped", "succeeded" and "failed"."""
    ended: bool
    created_at: datetime
    keys: tuple[str, ...]
    """Those in which its runs differ."""
    halving: bool
    metric: str
    """The field of a job that is a run's score: "best_eval_loss", or with no held-out data "loss".

    For `grpo` it is then "reward", of which the highest is the best.
    """
    size: int
    ended_runs: int
    runs: tuple[Run, ...]
    """The best first, and those with no score last."""

    @property
    def best(self) -> Run | None:
        return next((run for run in self.runs if run.score is not None), None)


class Sweep:
    """Get one from `Client.submit_sweep` or `Client.sweep`."""

    def __init__(self, connection: Connection, id: str) -> None:
        self._call, self.id = connection.call, encodable(id)

    def __repr__(self) -> str:
        return f"Sweep({self.id!r})"

    def status(self, *, reconnect: bool = False) -> SweepStatus:
        """With `reconnect`, it waits for a service that is away, as `wait` does."""
        return self._status(math.inf if reconnect else 0)

    def wait(self, timeout: float | None = None) -> SweepStatus:
        """Returns once every run has ended. Raises TimeoutError after `timeout` seconds."""
        return until_ended(f"Sweep {self.id}", self._status, timeout)

    def stop(self, *, now: bool = False) -> SweepStatus:
        """Asks every run to save a checkpoint and stop, or with `now` just to stop."""
        return sweep_of(self._call(lambda stub: stub.StopSweep, pb.StopSweepRequest(id=self.id, now=now)))

    def resume(self) -> tuple[str, ...]:
        """Resumes the stopped runs, but not those that halving stopped. Returns why any could not be."""
        request = pb.ResumeSweepRequest(id=self.id)
        return tuple(self._call(lambda stub: stub.ResumeSweep, request, repeatable=False, timeout=None).notes)

    def delete(self, *, checkpoints: bool = False) -> int:
        """Forgets an ended sweep and its runs. Returns how many checkpoints were deleted with them."""
        request = pb.DeleteSweepRequest(id=self.id, checkpoints=checkpoints)
        return self._call(lambda stub: stub.DeleteSweep, request, repeatable=False, timeout=None).checkpoints

    def _status(self, patience: float) -> SweepStatus:
        request = pb.GetSweepRequest(id=self.id)
        return sweep_of(self._call(lambda stub: stub.GetSweep, request, patience=patience))


def sweep_of(sweep: pb.Sweep) -> SweepStatus:
    return SweepStatus(
        id=sweep.id,
        name=sweep.name,
        owner=sweep.owner,
        state=messages.state_of(sweep.state),
        ended=sweep.ended,
        created_at=sweep.create_time.ToDatetime(UTC),
        keys=tuple(sweep.keys),
        halving=sweep.halving,
        metric=sweep.metric,
        size=sweep.size,
        ended_runs=sweep.ended_runs,
        runs=tuple(map(_run_of, sweep.runs)),
    )


def _run_of(run: pb.Run) -> Run:
    score = run.score if run.HasField("score") else None
    return Run(messages.status_of(run.job), run.index, json.loads(run.values_json), score)
