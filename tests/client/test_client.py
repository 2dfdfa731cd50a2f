import json

import numpy as np
import pytest

from meshwright.events import Output, Saved
from meshwright.spec import InputError, parse_job
from meshwright_client import Checkpoint, Client, Notice, ServiceError, Started, StateChange, Worker, messages
from meshwright_client.discovery import find_token
from meshwright_protos.v1 import jobs_pb2 as pb
from tests.service.fakes import TOKEN, document, step, wait_for


def test_paths_in_a_file_start_from_it_and_all_others_from_the_working_directory(
    served, tmp_path, monkeypatch
):
    (tmp_path / "jobs").mkdir()
    for name in ("jobs/a.txt", "a.txt"):
        (tmp_path / name).write_text("text")
    job = document(data={"train": "a.txt"})
    (tmp_path / "jobs" / "job.json").write_text(json.dumps(job))
    monkeypatch.chdir(tmp_path)
    data = served.client.submit("jobs/job.json", {"data.eval": "a.txt"}).spec()["data"]
    assert (data["train"], data["eval"]) == ([str(tmp_path / "jobs" / "a.txt")], [str(tmp_path / "a.txt")])
    for given in (job, parse_job(job)):
        assert served.client.submit(given).spec()["data"]["train"] == [str(tmp_path / "a.txt")]
    ended = served.finished()
    ended.resume({"data": {"train": "a.txt"}, "data.eval": ["a.txt"], "name": None})
    data = served.gang(ended, "prepare").assignment.spec["data"]
    assert data["train"] == data["eval"] == [str(tmp_path / "a.txt")]


def test_numpy_numbers_are_numbers(served):
    job = served.client.submit(document(), {"training.steps": np.int64(7)})
    assert job.status().total_steps == 7


def test_values_keep_their_meaning_in_the_service_and_its_spec_can_be_submitted_again(served, tmp_path):
    (tmp_path / "job.yaml").write_text(
        'task: {entry: "a:b", args: {weights: {0: 1.0, "0": 5.0}}}\ntraining: {steps: 1}\n'
        "environment: {variables: {CODE: 010, MASK: 0x1F}}"
    )
    job = served.client.submit(tmp_path / "job.yaml")
    preparing = served.gang(job, "prepare")
    job.stop(now=True)
    preparing.obey_kill()
    job.wait()
    shown = job.spec()

    assert parse_job(shown).task.args == {"weights": {0: 1.0, "0": 5.0}}
    assert shown["environment"]["variables"] == {"CODE": "010", "MASK": "0x1F"}
    assert served.client.submit(shown).spec() == shown


def test_watch_gives_events_as_they_happen_and_ends_with_the_job(served):
    job, gang = served.start(resources={"hosts": 2})
    events = job.watch()
    assert [next(events).state for _ in range(3)] == ["preparing", "queued", "starting"]
    gang.emit(Started(0), step(1, mfu=0.5))
    assert [next(events) for _ in range(3)] == [
        StateChange("running", None, None),
        Started(0),
        step(1, mfu=0.5),
    ]
    assert job.status().workers == (Worker(0, "host-a", 100), Worker(1, "host-a", 101))
    (node,) = served.client.cluster().nodes
    assert (node.free_cpu_hosts, node.job_ids) == (0, (job.id,))
    with pytest.raises(TimeoutError):
        job.wait(timeout=0)
    gang.emit(Notice("n"), Saved(10, "p", 3, [10]))
    gang.finish(10)
    assert list(events) == [Notice("n"), Checkpoint(10, "p", 3), StateChange("succeeded", None, None)]


def test_long_histories_come_whole(served):
    steps = [step(number, loss=1 / number) for number in range(1, 1202)]
    job = served.finished(Started(0), *steps)
    assert job.metrics() == steps
    assert list(job.watch())[-1202:-1] == steps


def test_logs_can_be_followed_and_narrowed_to_a_rank(served):
    job, gang = served.start(resources={"hosts": 2})
    followed = job.logs(follow=True, rank=0)
    gang.emit(Output("one"), rank=1)
    gang.emit(Output("zero"), rank=0)
    assert next(followed).text == "zero"
    assert wait_for(lambda: [(line.rank, line.text) for line in job.logs()]) == [(1, "one"), (0, "zero")]
    gang.finish(10)
    assert list(followed) == []
    assert [line.text for line in job.logs(rank=1, marks=True)] == [
        "Attempt 1 starts on 2 cpu hosts.",
        "one",
        "Attempt 1 has ended. The job has succeeded.",
    ]


def test_this_machines_service_is_found_through_the_home_folder(served, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_HOME", str(tmp_path))
    (tmp_path / "address").write_text(served.ports.api_address + "\n")
    with Client() as client, pytest.raises(ServiceError, match="needs a token"):
        client.cluster()
    (tmp_path / "token").write_text(TOKEN + "\n")
    with Client() as client:
        assert len(client.cluster().nodes) == 1
    assert find_token(None, "another-machine.invalid:7450") is None


def test_an_address_or_token_that_cannot_be_sent_is_named():
    with pytest.raises(InputError, match="address: expected HOST:PORT"):
        Client("http://127.0.0.1:7450")
    with pytest.raises(InputError, match="token: "):
        Client("127.0.0.1:7450", "two\nlines")


def test_states_and_events_from_a_newer_service_are_tolerated():
    status = messages.status_of(pb.Job(state=99, ended=True))
    assert (status.state, status.ended) == ("unknown", True)
    assert messages.event_of(pb.JobEvent(cursor=1)) is None
