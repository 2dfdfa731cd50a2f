"""Calls GetJob fifty times a second, from a process of its own."""

import time
from multiprocessing.connection import Connection

import grpc

from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_protos.v1.jobs_pb2_grpc import JobsStub

TOKEN = "a-token-for-one-benchmark"
SIGNED = (("authorization", f"Bearer {TOKEN}"),)
_WORTH_TELLING_SECONDS = 0.06


def probe(address: str, job_id: str, orders: Connection) -> None:
    """Sends back how long each call took, and the longest wait for a new step."""
    seconds, longest_wait, step, moved_at = [], 0.0, 0, time.perf_counter()
    with grpc.insecure_channel(address) as channel:
        stub, request = JobsStub(channel), pb.GetJobRequest(id=job_id)
        stub.GetJob(request, metadata=SIGNED)
        orders.send("ready")
        while not orders.poll(0.02):
            start = time.perf_counter()
            job = stub.GetJob(request, metadata=SIGNED)
            seconds.append((now := time.perf_counter()) - start)
            if seconds[-1] > _WORTH_TELLING_SECONDS:
                print(f"A GetJob took {seconds[-1] * 1e3:.0f} ms during the next job.", flush=True)
            longest_wait = max(longest_wait, now - moved_at)
            if job.step > step:
                step, moved_at = job.step, now
    orders.send((seconds, longest_wait))
