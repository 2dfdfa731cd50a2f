"""Sends seeded hostile jobs to a real service, beside a healthy job that must not notice them."""

import argparse
import collections
import contextlib
import io
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import grpc
import numpy as np
import psutil

from benchmarks.chaos.jobs import losses_at_the_end, two_host_job, wait_until_running
from benchmarks.chaos.site import enter_namespaces
from benchmarks.hostile_jobs import jobs
from benchmarks.hostile_jobs.probe import SIGNED, TOKEN, probe
from meshwright_client import Client, Job, JobStatus
from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_protos.v1.jobs_pb2_grpc import JobsStub

SLOWEST_MS = 100
_PATIENCE_SECONDS = 60
_MOST_BYTES = 6 * 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=300, help="random ones, beside the known ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--untimed", action="store_true", help="do not fail for a slow GetJob")
    arguments = parser.parse_args()
    enter_namespaces()
    draw, outcomes = random.Random(arguments.seed), collections.Counter[str]()
    with (
        tempfile.TemporaryDirectory(prefix="hostile-") as scratch,
        _serving(folder := Path(scratch)) as (address, service),
        Client(address, TOKEN) as client,
        grpc.insecure_channel(address) as channel,
    ):
        spec = two_host_job(10**6, hosts=1) | {"parallelism": {}, "priority": 1000, "checkpoint": {}}
        wait_until_running(healthy := client.submit(spec), past_step=10, hosts=1)
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(
            target=probe, args=(address, healthy.id, theirs), daemon=True
        ).start()
        theirs.close()
        ours.recv()
        others = (jobs.random_job(draw, folder) for _ in range(arguments.jobs))
        for job in itertools.chain(jobs.known_jobs(folder), others):
            outcome, said = _try(job, JobsStub(channel), client, service)
            outcomes[outcome] += 1
            print(f"{outcome:<24}{ascii(said)[:150]}", flush=True)
        ours.send("stop")
        seconds, longest_wait = ours.recv()
        healthy.stop()
        steps, attempts = len(losses_at_the_end(healthy)), healthy.status().attempt
    median, tail, most = 1e3 * np.percentile(seconds, [50, 99, 100])
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    print(f"GetJob, {len(seconds):,} calls: median {median:.1f} ms, p99 {tail:.1f} ms, most {most:.1f} ms.")
    print(f"The healthy job has a row for each of {steps:,} steps, at most {longest_wait:.1f} s apart.")
    if attempts > 1 or (most >= SLOWEST_MS and not arguments.untimed):
        sys.exit(f"The healthy job was restarted, or a GetJob took {SLOWEST_MS} ms.")


@contextlib.contextmanager
def _serving(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "meshwright_service.cli", "serve", "--port=0", "--dashboard-port=0"]
    variables = {"MESHWRIGHT_HOME": str(folder / "home"), "MESHWRIGHT_TOKEN": TOKEN, "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        [*command, "--cpu-hosts=2"], env=os.environ | variables, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout is not None
            line = next(line for line in process.stdout if line.startswith("Serving on"))
            yield line.split()[-1], psutil.Process(process.pid)
        finally:
            process.kill()  # Its Ray and its workers end with it.


def _try(job: jobs.Document, stub: JobsStub, client: Client, service: psutil.Process) -> tuple[str, str]:
    """The job goes as it is, without the checks that Meshwright's own client makes first."""
    archive = io.BytesIO()
    if "code" in job:
        with zipfile.ZipFile(archive, "w") as files:
            files.writestr("mine.py", jobs.CODE)
    request = pb.SubmitJobRequest(spec_json=json.dumps(job), code=archive.getvalue())
    try:
        made = client.job(stub.SubmitJob(request, metadata=SIGNED, timeout=30).id)
    except grpc.RpcError as error:
        if error.code() is not grpc.StatusCode.INVALID_ARGUMENT:
            sys.exit(f"{error} for {request.spec_json[:2000]}")
        return "refused", str(error.details())
    status = _end_of(made, service)
    assert status.reason_code != "service_error", f"{status.reason} for {request.spec_json[:2000]}"
    collections.deque(made.watch(), 0)
    made.delete(checkpoints=True)
    return f"{status.state} {status.reason_code or ''}".strip(), status.reason or request.spec_json


def _end_of(job: Job, service: psutil.Process) -> JobStatus:
    """One that is valid, but very long or large, is stopped."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (status := job.status()).ended:
        if status.step > 10 or time.monotonic() > deadline or _memory_of(service) > _MOST_BYTES:
            job.stop(now=True)
            return job.wait(60)
        time.sleep(0.2)
    return status


def _memory_of(service: psutil.Process) -> int:
    total = 0
    for process in (service, *service.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


if __name__ == "__main__":
    main()
