"""How long GetJob and a page of ListJobs take in a full, watched service, with 1,000 jobs and with 10,000."""

import argparse
import contextlib
import multiprocessing
import secrets
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import grpc
import numpy as np

from benchmarks.service_scale import history, watchers
from benchmarks.service_scale.launching import serving
from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_protos.v1.jobs_pb2_grpc import JobsStub

SIZES = (1_000, 10_000)
LIVE, REPLAYING = 89, 10
"""With the one that stops reading, 100 watchers."""
SLOWEST_MS, WORST_RATIO = 50, 2
_SETTLING_SECONDS = 3
_PAUSE_SECONDS = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="metric rows of the busy job")
    parser.add_argument("--rounds", type=int, default=2, help="how often each size is served, in turn")
    parser.add_argument("--seconds", type=float, default=20, help="of calls, for each size in each round")
    arguments = parser.parse_args()
    token = secrets.token_urlsafe()
    samples: dict[int, dict[str, list[float]]] = {jobs: defaultdict(list) for jobs in SIZES}
    with tempfile.TemporaryDirectory(prefix="service-scale-") as scratch:
        for jobs in SIZES:
            history.fill(Path(scratch, str(jobs)), jobs, arguments.rows)
        for jobs in SIZES * arguments.rounds:
            with (
                serving(Path(scratch, str(jobs)), token, arguments.rows) as (address, _),
                _watchers(address, token, arguments.rows) as watching,
            ):
                _measure(address, token, watching, arguments.seconds, samples[jobs])
    print(f"{arguments.rows:,} rows; {LIVE} live watchers, {REPLAYING} replaying, 1 that has stopped reading")
    if failures := _report(samples):
        sys.exit("\n".join(failures))


@contextlib.contextmanager
def _watchers(address: str, token: str, rows: int) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=watchers.watch, args=(address, token, rows, LIVE, REPLAYING, theirs), daemon=True
    )
    process.start()
    theirs.close()
    yield ours
    ours.send(False)
    process.join()
    if process.exitcode:
        sys.exit("A watcher failed.")


def _measure(
    address: str, token: str, watching: Connection, seconds: float, samples: dict[str, list[float]]
) -> None:
    def seen() -> watchers.Seen:
        watching.send(True)
        return watching.recv()

    seen()  # All have connected.
    time.sleep(_SETTLING_SECONDS)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub, metadata = JobsStub(channel), (("authorization", f"Bearer {token}"),)
        page = pb.ListJobsRequest()

        def next_page() -> None:
            """Of 100 jobs. It goes through all of them, and then starts again."""
            page.page_token = stub.ListJobs(page, metadata=metadata).next_page_token

        calls = {
            "GetJob": lambda: stub.GetJob(pb.GetJobRequest(id=history.BUSY_JOB), metadata=metadata),
            "ListJobs": next_page,
        }
        assert len(stub.ListJobs(pb.ListJobsRequest(), metadata=metadata).jobs) == 100
        seen()
        began = time.perf_counter()
        while time.perf_counter() - began < seconds:
            for name, call in calls.items():
                time.sleep(_PAUSE_SECONDS)
                start = time.perf_counter()
                call()
                samples[name].append(time.perf_counter() - start)
        meanwhile = seen()
    samples["step to watcher"] += meanwhile.delays
    samples["replayed"].append(meanwhile.replayed / (time.perf_counter() - began))


def _report(samples: dict[int, dict[str, list[float]]]) -> list[str]:
    """Prints the figures, and returns those that miss their mark."""
    failures = []
    print(f"{'':<16}{'jobs':>7}{'samples':>9}{'median ms':>11}{'p99 ms':>9}{'most ms':>9}")
    for name in ("GetJob", "ListJobs", "step to watcher"):
        tails = []
        for jobs in SIZES:
            median, tail, most = 1e3 * np.percentile(samples[jobs][name], [50, 99, 100])
            print(
                f"{name:<16}{jobs:>7,}{len(samples[jobs][name]):>9,}{median:>11.1f}{tail:>9.1f}{most:>9.1f}"
            )
            tails.append(tail)
        if name != "step to watcher":
            print(f"{'  ratio of p99':<43}{tails[1] / tails[0]:>9.2f}")
            if tails[1] >= SLOWEST_MS or tails[1] > WORST_RATIO * tails[0]:
                failures.append(f"{name} is over {SLOWEST_MS} ms, or over {WORST_RATIO} times as slow.")
    for jobs in SIZES:
        print(f"With {jobs:,} jobs, {np.mean(samples[jobs]['replayed']):,.0f} rows a second were replayed.")
    return failures


if __name__ == "__main__":
    main()
