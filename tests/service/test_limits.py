"""Each limit, against a service that the kernel ends if it takes much memory or processor time."""

import contextlib
import functools
import io
import json
import struct
import threading
import zipfile

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from meshwright_client import Client, Notice
from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_protos.v1 import jobs_pb2_grpc
from tests.service.fakes import SCRIPT, document, wait_for
from tests.service.listening import fake_serve, read_until

pytestmark = [pytest.mark.slow, pytest.mark.processes, pytest.mark.xdist_group("limits")]

MIB = 2**20
MORE_MEMORY = 600 * MIB
MORE_PROCESSOR_SECONDS = 30


class Capped:
    def __init__(self, home, address, channel, client):
        self.home, self.address, self.channel, self.client = home, address, channel, client
        self.signed = [("authorization", f"Bearer {(home / 'token').read_text().strip()}")]
        self.stub = jobs_pb2_grpc.JobsStub(channel)

    def refusal(self, method, request):
        with pytest.raises(grpc.RpcError) as caught:
            method(request, metadata=self.signed)
        return f"{caught.value.code().name} {caught.value.details()}"


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with fake_serve(home) as process:
        address = read_until(process, "Serving on")[-1].split()[-1]
        service = psutil.Process(process.pid)
        service.rlimit(psutil.RLIMIT_DATA, (service.memory_info().data + MORE_MEMORY,) * 2)
        service.rlimit(psutil.RLIMIT_CPU, (int(sum(service.cpu_times())) + MORE_PROCESSOR_SECONDS,) * 2)
        token = (home / "token").read_text().strip()
        with grpc.insecure_channel(address) as channel, Client(address, token, reconnect_seconds=0) as client:
            yield Capped(home, address, channel, client)
        assert process.poll() is None
        process.kill()
        assert "Error" not in process.stdout.read()


def archive_of(names, mebibytes=0):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name in names:
            with archive.open(name, "w") as file:
                for _ in range(mebibytes):
                    file.write(bytes(MIB))
    return buffer.getvalue()


def archive_that_is_all_index(entries):
    one = archive_of(["a/"])
    start, end = one.index(b"PK\x01\x02"), one.index(b"PK\x05\x06")
    index = one[start:end] * entries
    return one[:start] + index + struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 1, 1, len(index), start, 0)


def test_a_spec_that_is_too_large_or_too_deep(capped):
    for spec_json, message in (
        ("[" + "[]," * (15 * MIB) + "[]]", "at most 256 KiB"),
        ("[" * 200_000, "at most 32 deep"),
        ('{"a":' * 34 + "1" + "}" * 34, "at most 32 deep"),
    ):
        for method, kind in (
            (capped.stub.SubmitJob, pb.SubmitJobRequest),
            (capped.stub.PlanJob, pb.PlanJobRequest),
        ):
            assert message in capped.refusal(method, kind(spec_json=spec_json))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (functools.partial(bytes, 65 * MIB), "RESOURCE_EXHAUSTED"),
        (functools.partial(archive_of, ["zeros"], mebibytes=51), "at most 10,000 files and 50 MiB"),
        (functools.partial(archive_that_is_all_index, 1_200_000), "at most 10,000 files"),
        (lambda: archive_of(f"{n}/{'a/' * 500}b" for n in range(10_000)), "over 32 folders deep"),
        (
            lambda: archive_of(f"{n}/{('a' * 30 + '/') * 31}b" for n in range(10_000)),
            "at most 10,000 folders",
        ),
        (functools.partial(archive_of, ["../outside"]), "not a plain path inside the folder"),
    ],
)
def test_code_that_is_too_large_or_leaves_its_folder(capped, make, message):
    request = pb.SubmitJobRequest(spec_json=json.dumps(document(code="/code", script=SCRIPT)), code=make())
    assert message in capped.refusal(capped.stub.SubmitJob, request)


def test_large_requests_that_together_exceed_the_memory_wait_their_turn(capped):
    request = pb.SubmitJobRequest(
        spec_json=json.dumps(document(code="/code", script=SCRIPT)), code=bytes(20 * MIB)
    )
    submit = capped.channel.unary_unary("/meshwright.v1.Jobs/SubmitJob")
    sent = request.SerializeToString()
    calls = [submit.future(sent, metadata=capped.signed) for _ in range(24)]
    assert all("not a sound ZIP" in call.exception().details() for call in calls)


def test_streams_past_the_limit_until_one_closes(capped):
    request = pb.StreamLogsRequest(id=capped.client.submit(document()).id, follow=True)

    def opened():
        stream = capped.stub.StreamLogs(request, metadata=capped.signed)
        stack.callback(stream.cancel)
        return stream, bool(stream.initial_metadata())

    with contextlib.ExitStack() as stack:
        streams = [opened() for _ in range(501)]
        assert [is_open for _, is_open in streams] == [True] * 500 + [False]
        assert "limit of 500 open streams" in streams[-1][0].details()
        assert capped.client.cluster().nodes
        streams[0][0].cancel()
        wait_for(lambda: opened()[1])


def test_callers_without_the_token_get_few_streams_and_cannot_hold_up_health_checks(capped):
    health, request = health_pb2_grpc.HealthStub(capped.channel), health_pb2.HealthCheckRequest()
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.callback((stream := health.Watch(request)).cancel)
            assert next(stream).status == health_pb2.HealthCheckResponse.SERVING
        assert health.Watch(request).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        stack.callback((done := threading.Event()).set)
        silent = capped.channel.stream_unary("/grpc.health.v1.Health/Check")
        calls = [silent.future(iter(done.wait, True)) for _ in range(2)]
        assert health.Check(request).status == health_pb2.HealthCheckResponse.SERVING
        assert [call.code() for call in calls] == [grpc.StatusCode.DEADLINE_EXCEEDED] * 2


def test_a_job_that_floods_its_log_keeps_the_newest_and_says_what_was_dropped(capped):
    job = capped.client.submit(document(name="flood", script=SCRIPT))
    wait_for(lambda: next((line.text for line in job.logs()), "").split(" ")[0].count(",") == 1)
    job.stop(now=True)
    job.wait(60)
    first, *rest = (line.text for line in job.logs())
    assert first.endswith("earlier lines were dropped: a job keeps 32 MiB of log]")
    assert 31 * MIB < sum(map(len, rest)) < 32 * MIB
    first, *rest = (event.text for event in job.watch() if isinstance(event, Notice))
    assert ("earlier notices were dropped" in first, len(rest)) == (True, 1000)
    assert rest[-1] == f"{'y' * 16_320} [3,680 more characters were dropped]"
    assert (capped.home / "store.sqlite").stat().st_size < 70 * MIB
