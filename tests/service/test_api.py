"""The API as any gRPC client sees it."""

import json
from importlib.resources import files

import grpc
import jsonschema
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from meshwright.events import Output, Started
from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_protos.v1 import jobs_pb2_grpc
from meshwright_service.store import volume
from tests.service.fakes import TOKEN, document, step

SIGNED = (("authorization", f"Bearer {TOKEN}"),)


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.ports.api_address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return jobs_pb2_grpc.JobsStub(channel)


def refusal(method, request, metadata=SIGNED):
    with pytest.raises(grpc.RpcError) as caught:
        next(method(request, metadata=metadata))
    return caught.value.code().name, caught.value.details()


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", TOKEN, f"Basic {TOKEN}"])
def test_no_call_answers_without_the_token(channel, header):
    metadata = (("authorization", header),) if header else ()
    ask = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    (answer,) = ask(iter([reflection_pb2.ServerReflectionRequest(list_services="")]), metadata=SIGNED)
    paths = [
        f"/{service.name}/{method.name}"
        for service in answer.list_services_response.service
        for method in descriptor_pool.Default().FindServiceByName(service.name).methods
        if service.name != "grpc.health.v1.Health"
    ]
    assert len(paths) == len(pb.DESCRIPTOR.services_by_name["Jobs"].methods) + 1
    for path in (*paths, "/no.Such/Method"):
        assert refusal(channel.unary_stream(path), b"", metadata)[0] == "UNAUTHENTICATED"


def test_health_needs_no_token_and_reflection_does(channel):
    check = health_pb2_grpc.HealthStub(channel).Check
    for name in ("", "meshwright.v1.Jobs"):
        assert (
            check(health_pb2.HealthCheckRequest(service=name)).status
            == health_pb2.HealthCheckResponse.SERVING
        )
    ask = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    (answer,) = ask(iter([request]), metadata=SIGNED)
    assert "meshwright.v1.Jobs" in [service.name for service in answer.list_services_response.service]
    assert refusal(ask, iter([request]), ())[0] == "UNAUTHENTICATED"


def test_a_repeated_request_makes_no_second_job(stub):
    request = pb.SubmitJobRequest(spec_json=json.dumps(document()), request_id="r")
    assert stub.SubmitJob(request, metadata=SIGNED).id == stub.SubmitJob(request, metadata=SIGNED).id
    request.spec_json = json.dumps(document(name="another"))
    assert refusal(stub.SubmitJob, request)[0] == "ALREADY_EXISTS"


def test_the_service_checks_a_spec_itself(stub, served):
    mistakes = {
        "spec_json: not valid JSON": "{",
        "spec_json: expected a JSON object": "[]",
        "spec_json: values may nest": "[" * 100_000,
        "spec_json: values may nest at most 32": '{"a":' * 40 + "1" + "}" * 40,
        "spec_json: it may have at most 256 KiB": " " * 300_000,
        "training.step: unknown key. Did you mean steps?": json.dumps(document(training={"step": 1})),
        "data.train: a.txt is relative": json.dumps(document(data={"train": "a.txt"})),
        "data.train: /nowhere/a.txt does not exist": json.dumps(document(data={"train": "/nowhere/a.txt"})),
        "data.train: ééé": json.dumps(document(data={"train": "é" * 4000})),
        "name: ": json.dumps(document(name="\ud800")),
        "resources.hosts: the job needs 4 cpu hosts": json.dumps(document(resources={"hosts": 4})),
    }
    for start, spec_json in mistakes.items():
        code, details = refusal(stub.SubmitJob, pb.SubmitJobRequest(spec_json=spec_json))
        assert (code, details[: len(start)]) == ("INVALID_ARGUMENT", start)
    assert list(served.client.jobs()) == []


def test_pages_of_jobs_stay_whole_while_jobs_are_added(stub, served):
    ids = [served.client.submit(document()).id for _ in range(4)]
    first = stub.ListJobs(pb.ListJobsRequest(page_size=2), metadata=SIGNED)
    served.client.submit(document())
    second = stub.ListJobs(pb.ListJobsRequest(page_size=2, page_token=first.next_page_token), metadata=SIGNED)
    assert [job.id for job in (*first.jobs, *second.jobs)] == ids[::-1]
    assert second.next_page_token == ""
    assert refusal(stub.ListJobs, pb.ListJobsRequest(page_token="x"))[0] == "INVALID_ARGUMENT"


def test_streams_go_on_from_a_cursor(stub, served):
    job = served.finished(Started(0), Output("a"), step(1), Output("b"), step(2))
    for method, kind in ((stub.WatchJob, pb.WatchJobRequest), (stub.StreamLogs, pb.StreamLogsRequest)):
        whole = list(method(kind(id=job.id), metadata=SIGNED))
        assert len(whole) >= 2
        for index, message in enumerate(whole):
            assert list(method(kind(id=job.id, cursor=message.cursor), metadata=SIGNED)) == whole[index + 1 :]
        assert refusal(method, kind(id="nothing"))[0] == "NOT_FOUND"


def test_watchers_that_do_not_read_hold_up_no_other(served):
    job = served.finished(*[Output("x" * 10_000)] * 100)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(served.ports.api_address, small_window) as channel:
        watch = jobs_pb2_grpc.JobsStub(channel).StreamLogs
        stalled = [watch(pb.StreamLogsRequest(id=job.id), metadata=SIGNED) for _ in range(20)]
        assert all(stream.initial_metadata() for stream in stalled)
        assert len(list(job.logs())) == 100
        assert len(list(stalled[0])) == 100


def test_a_reader_of_one_rank_is_told_of_dropped_lines_too(served, monkeypatch):
    monkeypatch.setattr(volume, "MOST_LOG_BYTES", 100)
    (line,) = served.finished(Output("a"), Output("b")).logs(rank=1)
    assert (line.rank, line.text[:3]) == (1, "[4 ")  # With the marks of its attempt.


def test_the_published_schema_takes_what_the_service_takes(served):
    schema = json.loads((files("meshwright_protos.v1") / "job.schema.json").read_text())
    jsonschema.validate(document(), schema)
    jsonschema.validate(served.finished().spec(), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document(training={"step": 1}), schema)
    for model in ({"family": "gemma3", "global_layers": [1]}, {"family": "mine:Mine", "taps": 3}):
        jsonschema.validate(document() | {"model": model}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document() | {"model": {"family": "llama", "layer": 2}}, schema)
