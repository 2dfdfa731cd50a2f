"""A sweep on a running service, timed as its client sees it."""

import time
from collections.abc import Sequence

from benchmarks.sweep_speed.result import RATE, Result
from meshwright.spec import JobSpec
from meshwright_client import Client


def measure(client: Client, spec: JobSpec, rates: Sequence[float], halving: bool = True) -> Result:
    began = time.monotonic()
    status = client.submit_sweep(spec, {RATE: rates}, halving=halving).wait()
    seconds = time.monotonic() - began
    for job in (run.job for run in status.runs if run.job.state == "failed"):
        raise SystemExit(f"{job.name} has failed: {job.reason}")
    rows = {run.values[RATE]: client.job(run.job.id).metrics() for run in status.runs}
    return Result(
        seconds,
        {rate: {x.step: x.eval_loss for x in rows[rate] if x.eval_loss is not None} for rate in rows},
    )
