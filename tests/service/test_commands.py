"""The commands, against a real service on a fake cluster. Some need a process of their own."""

import contextlib
import json
import math
import os
import pty
import socket
import subprocess

import pytest

from meshwright.events import Exited, Failed, Notice, Output, Saved, Started
from meshwright_service.server import Home
from meshwright_service.store import Order
from tests.service.command_line import COMMAND, in_process, meshwright, objects, one_line
from tests.service.fakes import TOKEN, FakeCluster, document, plan, serving, step, wait_for

pytestmark = pytest.mark.processes


@pytest.fixture
def served(tmp_path, monkeypatch):
    with serving(tmp_path / "home", FakeCluster(embedded=False)) as served:
        monkeypatch.setenv("MESHWRIGHT_ADDRESS", served.ports.api_address)
        monkeypatch.setenv("MESHWRIGHT_TOKEN", TOKEN)
        yield served


@pytest.fixture
def job_file(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(document()))
    return tmp_path / "job.json"


def loaded_packages(result):
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("training.stepz=3", "training.stepz: unknown key. Did you mean steps?"),
        ("data.train={folder}/missing.txt", "missing.txt does not exist"),
        ("data.train={folder}/empty.txt", "empty.txt is empty"),
        ("resources.accelerator=h100", "resources.accelerator: this machine has no h100"),
        ("resources.hosts=3", "training.batch_size: 16 rows cannot be split over 3 devices"),
        ("training.steps", "expected section.key=value"),
    ],
)
def test_run_refuses_a_mistake_in_one_line(job_file, tmp_path, setting, message):
    (tmp_path / "empty.txt").touch()
    assert message in one_line(in_process("run", job_file, "--set", setting.format(folder=tmp_path)), 2)


def test_broken_yaml_is_reported_with_its_line_and_before_ray_is_loaded(tmp_path):
    (tmp_path / "job.yaml").write_text("name: a\nmodel: {family: llama\n")
    assert "job.yaml, line 3: not valid YAML" in one_line(meshwright("submit", tmp_path / "job.yaml"), 2)
    packages = loaded_packages(meshwright("run", tmp_path / "job.yaml", PYTHONPROFILEIMPORTTIME=1))
    assert "ruamel" in packages
    assert packages.isdisjoint({"ray", "jax"})


@pytest.mark.parametrize(("taken", "free"), [("--port", "--dashboard-port"), ("--dashboard-port", "--port")])
def test_a_taken_port_is_one_line(tmp_path, taken, free):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        result = meshwright("serve", taken, port, free, 0, MESHWRIGHT_HOME=tmp_path)
    assert f"{taken}: port {port} on 127.0.0.1 is taken" in one_line(result, 1)


def test_a_second_service_on_a_home_is_refused(tmp_path):
    with Home(tmp_path):
        result = meshwright("serve", "--port", 0, "--dashboard-port", 0, MESHWRIGHT_HOME=tmp_path)
    assert f"Another service (process {os.getpid()})" in one_line(result, 1)


def test_a_service_or_a_ray_that_is_down_is_one_line(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"No service answers at {address}" in one_line(
            meshwright("list", MESHWRIGHT_ADDRESS=address), 1
        )
        flags = ("--port", 0, "--dashboard-port", 0, "--ray-address", address)
        assert "--ray-address: nothing answers" in one_line(
            meshwright("serve", *flags, MESHWRIGHT_HOME=tmp_path), 1
        )


def test_a_wrong_token_and_an_unknown_job_are_one_line_each(served):
    assert "refused the token" in one_line(meshwright("list", MESHWRIGHT_TOKEN="wrong"), 1)
    assert "There is no job 'nothing'" in one_line(meshwright("status", "nothing"), 1)


def test_help_and_list_load_nothing_heavy(served):
    for command in ("--help", "list"):
        result = meshwright(command, PYTHONPROFILEIMPORTTIME=1)
        assert result.returncode == 0
        assert "typer" in loaded_packages(result)
        assert loaded_packages(result).isdisjoint({"jax", "ray", "numpy", "ruamel", "fastapi"})


def test_a_job_too_large_for_a_cluster_that_can_grow_says_what_it_waits_for(served, job_file):
    job = served.client.job(in_process("submit", job_file, "--set", "resources.hosts=4").stdout.strip())
    served.gang(job, "prepare").prepare()
    wait_for(lambda: job.status().reason)
    assert "needs 4 cpu hosts, and the cluster has 2 cpu hosts" in in_process("status", job.id).stdout


def test_json_output_is_strict_json_with_the_documented_keys(served):
    steps = (step(1, 2.0), step(10, math.nan, eval_loss=1.5))
    job = served.finished(Started(0), Notice("hello"), *steps, Saved(10, "/p", 3, [10]))
    (status,) = objects(in_process("status", job.id, "--json"))
    expected = {
        "id": job.id,
        "name": "tiny",
        "state": "succeeded",
        "step": 10,
        "loss": None,
        "eval_loss": 1.5,
    }
    expected |= {"attempt": 1, "mesh": {"data": 1, "fsdp": 1, "tensor": 1}, "workers": []}
    assert status.items() >= {**expected, "reason": None, "reason_code": None}.items()
    assert objects(in_process("list", "--json")) == [status]
    rows = objects(in_process("metrics", job.id, "--json"))
    assert [(row["step"], row["loss"], "eval_loss" in row) for row in rows] == [
        (1, 2.0, False),
        (10, None, True),
    ]
    assert objects(in_process("watch", job.id, "--json")) == rows
    assert objects(in_process("checkpoints", job.id, "--json")) == [{"step": 10, "path": "/p", "bytes": 3}]
    assert objects(in_process("cluster", "--json"))[0]["cpu_hosts"] == 2


def test_tables_show_users_text_as_text(served):
    events = (Started(0), Output("\x1b[2Jwiped"), step(10, 2.5), Saved(10, "/p", 3000, [10]))
    job = served.finished(*events, name="[bold]x[/nothing]")
    assert in_process("list").stdout.split()[8:] == [
        job.id,
        "[bold]x[/nothing]",
        "succeeded",
        "10/10",
        "2.5000",
        "1",
        "0",
    ]
    assert [line.partition("[rank 0] ")[2] for line in in_process("logs", job.id).stdout.splitlines()] == [
        "Attempt 1 starts on 1 cpu host.",
        "\\x1b[2Jwiped",
        "Attempt 1 has ended. The job has succeeded.",
    ]
    assert in_process("metrics", job.id).stdout.splitlines()[1].split()[:2] == ["10", "2.5000"]
    assert in_process("checkpoints", job.id).stdout.split()[3:] == ["10", "3.0", "kB", "/p"]
    assert in_process("cluster").stdout.split()[7:11] == ["host-a", "cpu", "-", "2/2"]


@pytest.mark.parametrize(("code", "status"), [("bad_input", 2), ("not_finite", 1), ("does_not_fit", 1)])
def test_watching_a_job_that_fails_gives_its_reason_and_status(served, code, status):
    job = served.client.submit(document())
    served.gang(job, "prepare").emit(Failed(code, "The reason."), Exited(1))
    assert one_line(in_process("watch", job.id), status) == "error: The reason.\n"


def test_stop_waits_for_the_checkpoint_and_resume_and_delete_follow(served):
    job, gang = served.start()
    gang.emit(Started(0))
    wait_for(lambda: job.status().state == "running")
    with subprocess.Popen([*COMMAND, "stop", job.id, "--json"], stdout=subprocess.PIPE) as stop:
        wait_for(lambda: gang.gang.order is Order.SAVE_AND_STOP)
        gang.emit(Saved(4, "/p", 1, [4]))
        gang.finish(4, stopped=True)
        assert json.load(stop.stdout).items() >= {"state": "stopped", "step": 4}.items()
    assert stop.returncode == 0
    assert "reshapes" in in_process("resume", job.id, "--step", 4, "--set", "training.steps=20").stderr
    served.gang(job, "prepare").emit(Failed("bad_input", "No."), Exited(1))
    job.wait(60)
    assert "Its checkpoints stay" in in_process("delete", job.id).stdout
    assert list(served.client.jobs()) == []


def test_status_and_watch_show_the_plan(served):
    job = served.planned(reported := plan(notes=["It is near the limit."]))
    summary = "data 1 x fsdp 1 x tensor 1, remat none, microbatch 16: about 500 ms a step"
    for shown in (in_process("status", job.id).stdout, in_process("watch", job.id, "--json").stderr):
        assert summary in shown
        assert "It is near the limit.\n" in shown
    (status,) = objects(in_process("status", job.id, "--json"))
    assert status["plan"] == {
        key: reported[key] for key in reported if not key.startswith(("version", "compiled"))
    }


def test_force_reaches_the_worker_from_submit_and_from_resume(served, job_file):
    forced = served.client.job(in_process("submit", job_file, "--force").stdout.strip())
    assert served.gang(forced, "prepare").assignment.force
    job = served.finished()
    assert objects(in_process("resume", job.id, "--force", "--json"))[0]["state"] == "preparing"
    assert served.gang(job, "prepare").assignment.force


def test_a_terminal_gets_a_progress_bar(served):
    job = served.finished(Started(0), Notice("[/not markup]"), step(1), step(10, 0.25))
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"}
    shown = b""
    with subprocess.Popen([*COMMAND, "watch", job.id], stdout=theirs, env=environment):
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux's way of saying that the other end has closed.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    for part in ("━", "10/10", "loss 0.2500", "[/not markup]"):
        assert part in shown.decode()
