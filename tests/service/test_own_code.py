"""Tasks, scripts and their code, through a real service on a fake cluster."""

import io
import json
import math
import os
import shutil
import zipfile

import httpx
import pytest

from meshwright.events import Exited, Failed, Notice, Output, Result, Started, Step
from meshwright.spec import InputError
from meshwright_client import JobError, LogLine, ServiceError
from meshwright_service.cluster.packages import install_failure
from meshwright_service.scheduler.preparing import MOST_PREPARING
from meshwright_service.store import Order
from tests.service.command_line import in_process, meshwright, objects, one_line
from tests.service.fakes import SCRIPT, TOKEN, document, serving, step, wait_for, write_files

MARKUP = "<img src=x>\x1b[2J"
TRACEBACK = f'Traceback (most recent call last):\n  File "mine.py", line 2\nValueError: {MARKUP}\n'


def command(served, *arguments):
    return in_process(*arguments, MESHWRIGHT_ADDRESS=served.ports.api_address, MESHWRIGHT_TOKEN=TOKEN)


def page(served, path):
    headers = {"authorization": f"Bearer {TOKEN}"}
    return httpx.get(served.ports.dashboard_url + path, headers=headers, trust_env=False).raise_for_status()


def test_a_job_keeps_its_code_through_a_restart_and_a_resume_until_it_is_deleted(tmp_path):
    folder, home = write_files(tmp_path / "code", {"mine.py": "first"}), tmp_path / "home"
    (tmp_path / "code" / "table").write_bytes(os.urandom(6 * 2**20))
    with serving(home) as served:
        job = served.finished(task=SCRIPT, code=folder)
    shutil.rmtree(folder)
    with serving(home) as served:
        job = served.client.job(job.id)
        with pytest.raises(InputError, match=r"^code: .*submit a new job with checkpoint\.directory="):
            job.resume({"code": folder})
        with pytest.raises(InputError, match=r"a\.whl is not in the code that the job was sent with"):
            job.resume({"environment.pip": f"{folder}/a.whl"})
        job.resume()
        gang = served.gang(job, "prepare")
        assert zipfile.ZipFile(io.BytesIO(gang.code)).read("mine.py") == b"first"
        gang.emit(Failed("bad_input", "No such module."), Exited(1))
        job.wait(60)
        job.delete()
        assert sum(path.stat().st_size for path in home.glob("store.sqlite*")) < 2**20


def test_a_repeated_request_must_have_the_same_code(served, tmp_path):
    job = document(script=SCRIPT, code=write_files(tmp_path / "code", {"mine.py": "first"}))
    assert served.client.submit(job, request_id="r").id == served.client.submit(job, request_id="r").id
    write_files(tmp_path / "code", {"mine.py": "second"})
    with pytest.raises(ServiceError, match="other code"):
        served.client.submit(job, request_id="r")


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"code": "/nowhere"}, "code: /nowhere does not exist"),
        ({"environment": {"secrets": ["NOT_EXPORTED"]}}, "environment.secrets: NOT_EXPORTED is not in"),
        ({"environment": {"pip": ["/nowhere/a.whl"]}}, "environment.pip: /nowhere/a.whl does not exist"),
        ({"script": {"entry": lambda: None}}, "script.entry: .* Move it to the top level of a .py file"),
    ],
)
def test_what_a_worker_could_never_get_is_refused_at_submission(served, sections, message):
    with pytest.raises(InputError, match=message):
        served.client.submit(document(**{"script": SCRIPT, **sections}))
    assert list(served.client.jobs()) == []


@pytest.mark.processes
def test_run_refuses_a_missing_folder_in_one_line(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(document(script=SCRIPT, code="missing")))
    assert f"code: {tmp_path}/missing does not exist" in one_line(meshwright("run", tmp_path / "job.json"), 2)


def test_an_entry_may_be_the_function_itself(served):
    job = served.client.submit(document(script={"entry": shutil.which, "args": {"cmd": "sh"}}))
    assert job.spec()["script"] == {"entry": "shutil:which", "args": {"cmd": "sh"}}


def test_stopping_kills_a_script_and_resuming_runs_it_from_the_start(served):
    job, gang = served.start(script=SCRIPT)
    served.client.submit(document(script=SCRIPT)).stop()  # Scripts have no directory to compete for.
    gang.emit(Started(0), Result("too early"))
    wait_for(lambda: job.status().state == "running")
    job.stop()
    wait_for(lambda: gang.gang.order is Order.KILL)
    gang.obey_kill()
    with pytest.raises(JobError, match="stopped"):
        job.result(60)
    assert (job.status().result, job.checkpoints()) == (None, [])
    with pytest.raises(InputError, match="a script has no checkpoints"):
        job.resume(step=0)
    assert "runs again from the start" in job.resume({"script.args.n": 2}).notes[0]
    served.gang(job, "prepare").prepare()
    served.gang(job).emit(Started(0), Result({"n": [2]}))
    served.gang(job).finish(0)
    assert job.result(60) == {"n": [2]}
    job.delete(checkpoints=True)


def test_watch_can_add_what_rank_0_prints_in_order_and_once(served):
    job, gang = served.start(script=SCRIPT, resources={"hosts": 2})
    gang.emit(Output("other"), rank=1)
    gang.emit(Output("a"), Notice("b"), Output("c"))
    gang.finish(0)
    texts = [event.text for event in job.watch(output=True) if isinstance(event, LogLine | Notice)]
    assert texts == ["a", "b", "c"]
    assert not any(isinstance(event, LogLine) for event in job.watch())


@pytest.mark.processes
def test_a_result_is_shown_as_text(served):
    job = served.finished(Started(0), Result({"k": MARKUP}), script=SCRIPT, parallelism={"mode": "explicit"})
    assert command(served, "watch", job.id).stdout.endswith('Result: {"k": "<img src=x>\\u001b[2J"}\n')
    status = command(served, "status", job.id).stdout
    assert 'result       {"k": "<img src=x>\\u001b[2J"}' in status
    assert "tensor 1, in explicit mode" in status
    assert "&lt;img src=x&gt;" in page(served, f"jobs/{job.id}").text
    assert "in explicit mode" in page(served, f"jobs/{job.id}").text
    assert job.id in page(served, "").text


@pytest.mark.processes
def test_an_error_in_user_code_is_the_cause_and_its_traceback_is_shown_as_text(served):
    job, gang = served.start(task=SCRIPT, resources={"hosts": 2})
    gang.emit(Failed("worker_error", "A peer has gone."), rank=0, at=1)
    gang.emit(Failed("user_error", "ValueError: mine", TRACEBACK), Exited(1), rank=1, at=2)
    gang.emit(Exited(1), rank=0, at=3)
    status = job.wait(60)
    assert (status.reason_code, status.reason) == ("user_error", "Rank 1 on host-a: ValueError: mine")
    assert [line.text for line in job.logs(rank=1)] == [*TRACEBACK.splitlines(), "ValueError: mine"]
    assert objects(command(served, "status", job.id, "--json"))[0]["traceback"] == TRACEBACK
    shown = TRACEBACK.replace("\x1b", "\\x1b")
    assert command(served, "status", job.id).stdout.endswith(shown)
    watch = command(served, "watch", job.id)
    assert (watch.returncode, watch.stderr) == (1, f"{shown}error: {status.reason}\n")
    assert "ValueError: &lt;img src=x&gt;" in page(served, f"jobs/{job.id}").text
    assert job.resume().status.traceback is None


@pytest.mark.processes
def test_a_tasks_metrics_reach_every_view(served):
    own = {"accuracy": 0.75, "eval_accuracy": 0.625, "spread": math.inf}
    job = served.finished(Started(0), step(1), Step(10, 1.0, math.nan, 0.5, 9.0, None, 2.0, own), task=SCRIPT)
    assert [row.metrics for row in job.metrics()] == [{}, own]
    first, last = objects(command(served, "metrics", job.id, "--json"))
    assert "metrics" not in first
    assert (last["metrics"], last["learning_rate"]) == ({**own, "spread": None}, None)
    header, *_, row = (line.split() for line in command(served, "metrics", job.id).stdout.splitlines())
    assert (header[-3:], row[-3:], row[3]) == (list(own), ["0.75", "0.625", "inf"], "-")
    lines = command(served, "watch", job.id).stdout
    assert ("accuracy 0.75  eval_accuracy 0.625" in lines, "nan" in lines) == (True, False)
    assert "<dd>0.625</dd>" in page(served, f"jobs/{job.id}").text
    series = page(served, f"jobs/{job.id}/curves").json()["series"]
    assert {name: series[f"metrics.{name}"]["points"][-1][1] for name in own} == last["metrics"]


def test_slow_installs_do_not_keep_another_job_from_preparing(served):
    for _ in range(MOST_PREPARING):
        served.gang(served.client.submit(document(environment={"pip": ["slow"]})), "prepare")
    assert served.finished().status().state == "succeeded"


def test_an_install_that_runs_out_of_time_says_so():
    failure = install_failure(
        "Failed to install runtime_env within the timeout of 1800 seconds.\nTimeoutError"
    )
    assert "the install failed: it took over 30 minutes." in failure.message


@pytest.mark.processes
def test_train_installs_nothing_and_ends_with_a_scripts_result_or_traceback(tmp_path):
    write_files(tmp_path, {"mine.py": "def main(n):\n    print('dividing')\n    return 6 / n"})
    job = document(script={**SCRIPT, "args": {"n": 4}}, code=".", environment={"pip": ["anything"]})
    (tmp_path / "job.json").write_text(json.dumps(job))
    done = meshwright("train", tmp_path / "job.json", "--json", "--set", "notify.secret=HOOK")
    assert objects(done) == [{"result": 1.5}]
    assert "notify: `meshwright train` has no service, and sends nothing" in done.stderr
    assert ("installs nothing" in done.stderr, "dividing\n" in done.stderr) == (True, True)
    failed = meshwright("train", tmp_path / "job.json", "--set", "script.args.n=0")
    assert (failed.returncode, "    return 6 / n\n" in failed.stderr) == (1, True)
