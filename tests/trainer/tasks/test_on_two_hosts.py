import json
import os
import queue
from pathlib import Path

import numpy as np
import pytest

from meshwright.events import Exited, Failed, Finished, Output, Result, Step
from meshwright.launch import Assignment, Group, WorkerProcess, free_port
from meshwright.launch.local import LocalRun
from meshwright.spec import parse_job
from tests.trainer.jobs import attempt
from tests.trainer.tasks.runs import curves, task_document, task_job

pytestmark = pytest.mark.processes

ROOT = Path(__file__).parents[3]
TWO_HOSTS = {"accelerator": "cpu", "hosts": 2, "devices_per_host": 2}


def local_run(document):
    return LocalRun(parse_job(document), os.environ["JAX_COMPILATION_CACHE_DIR"])


@pytest.mark.parametrize(
    ("entry", "code"),
    [
        ("linen_task", "."),
        pytest.param("denoiser:build", "examples/denoiser", marks=pytest.mark.exhaustive),
        pytest.param("classifier:build", "examples/classifier", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_a_task_stops_on_two_hosts_and_goes_on_with_one_as_a_single_device_would(
    entry, code, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / code)
    overrides = {"code": str(ROOT / code), "resources": TWO_HOSTS, "training.steps": 100_000}
    run, before = local_run(task_document(entry, tmp_path, overrides)), []
    for event in run.events():
        before.append(event)
        if isinstance(event, Step) and event.step == 1:
            run.interrupt()
    assert before[-1] == Finished(len(curves(before)), stopped=True), before

    steps = {"training.steps": before[-1].step + 10}
    after = attempt(task_job(entry, tmp_path, steps, fsdp=2))

    expected = curves(attempt(task_job(entry, tmp_path / "whole", steps)))
    np.testing.assert_allclose(
        np.concatenate([curves(before), curves(after)]), expected, rtol=1e-4, atol=1e-4
    )


def end_of_a_rank_whose_peer_is_killed(tmp_path):
    settings = {"code": str(ROOT), "resources": TWO_HOSTS, "training.steps": 100_000}
    spec, inbox = task_job("linen_task", tmp_path, settings, fsdp=4), queue.Queue()
    address, cache = f"127.0.0.1:{free_port('127.0.0.1')}", os.environ["JAX_COMPILATION_CACHE_DIR"]
    workers = [
        WorkerProcess(
            Assignment("train", spec.document(), Group(rank, 2, address), None, cache, spec.code),
            [inbox.put, lambda event: None][rank],
            dict(os.environ),
        )
        for rank in (0, 1)
    ]
    try:
        while not isinstance(event := inbox.get(), Failed | Exited):
            if isinstance(event, Step) and event.step == 5:
                workers[1].kill()
    finally:
        for worker in workers:
            worker.kill()
    return event


@pytest.mark.slow
def test_a_rank_whose_peer_is_killed_does_not_blame_the_users_code(tmp_path):
    # The survivor may be ended by a signal before it can report, which blames nobody and shows nothing.
    for number in range(5):
        event = end_of_a_rank_whose_peer_is_killed(tmp_path / str(number))
        if not (isinstance(event, Exited) and event.status < 0):
            break

    assert isinstance(event, Failed), event
    assert (event.code, "Gloo" in event.message) == ("worker_error", True)


def test_the_library_works_across_hosts_in_a_script():
    script = {"entry": "tests.trainer.tasks.scripts:across_hosts"}
    document = {
        "script": script,
        "code": str(ROOT),
        "resources": TWO_HOSTS,
        "parallelism": {"mode": "explicit"},
    }

    *_, result, end = [event for event in local_run(document).events() if not isinstance(event, Output)]

    assert end == Finished(0, stopped=False), end
    assert result == Result(
        {
            "mesh": {"data": 1, "fsdp": 4, "tensor": 1},
            "whole": list(range(8)),
            "per_host": [0, 0, 1, 1],
            "shards": [64, 128, 64],
            "sum": 256 * 128 * (256 * 128 - 1) // 2,
            "squares": [0, 1, 4, 9, 16],
            "keys_agree": True,
            "nan": None,
        }
    )


@pytest.mark.slow
def test_hosts_that_part_ways_fail_instead_of_hanging_or_training_on(tmp_path):
    place = {"code": str(ROOT), "resources": TWO_HOSTS}
    script = {"script": {"entry": "tests.trainer.tasks.scripts:only_the_lead_returns"}, **place}
    task = task_document("tests.trainer.tasks.scripts:unseeded_task", tmp_path, place)

    assert "must be returned by every host" in list(local_run(script).events())[-1].message
    assert "different values for parameters.up" in list(local_run(task).events())[-1].message


def test_an_error_in_user_code_comes_back_with_its_traceback_and_without_secrets(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import os\n\ndef main():\n    print(os.environ['GREETING'], os.environ['KEY'])\n"
        "    print('x' * 16380 + os.environ['KEY'])\n    raise KeyError(os.environ['KEY'])\n"
    )
    monkeypatch.setenv("KEY", "hunter2-hunter2")
    environment = {"variables": {"GREETING": "hello"}, "secrets": ["KEY"]}

    events = list(
        local_run(
            {"script": {"entry": "mine:main"}, "code": str(tmp_path), "environment": environment}
        ).events()
    )

    failure = events[-1]
    assert failure == Failed("user_error", "KeyError: '[KEY]' (mine.py, line 6)", failure.traceback)
    assert failure.traceback.splitlines()[1].endswith('mine.py", line 6, in main')
    assert Output("hello [KEY]") in events
    assert "hunt" not in json.dumps(list(map(str, events)))
