"""The gRPC server: `Jobs`, health and reflection."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from meshwright_protos.v1 import jobs_pb2, jobs_pb2_grpc
from meshwright_protos.v1.limits import MOST_CODE_BYTES
from meshwright_service.api.guard import Guard
from meshwright_service.api.servicer import JobsServicer
from meshwright_service.jobs import Operations

_OPTIONS = [
    # By default two gRPC servers share a port in silence, and each gets some of the calls.
    ("grpc.so_reuseport", 0),
    # Room for a job's code, the archive's own index, and a spec.
    ("grpc.max_receive_message_length", MOST_CODE_BYTES + 14 * 2**20),
    # A call that waits for its turn may send this much. Left to itself, gRPC soon lets it send everything.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**20),
    # Clients ping, so that one that watches a quiet job notices a dead network.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]


async def make_server(operations: Operations) -> grpc.aio.Server:
    """Returns a server that has no port yet, and is not started."""
    server = grpc.aio.server(interceptors=[Guard(operations.users)], options=_OPTIONS)
    name = jobs_pb2.DESCRIPTOR.services_by_name["Jobs"].full_name
    jobs_pb2_grpc.add_JobsServicer_to_server(JobsServicer(operations), server)
    checks = health.aio.HealthServicer()
    await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server
