"""A real MLflow server, behind a real service whose workers say what the test tells them to."""

import math
import signal

import pytest

from meshwright.events import Evaluated, Exited, Saved, Started
from meshwright_service.tracking import processes
from tests.service.fakes import FakeCluster, serving, step, wait_for
from tests.service.tracking.servers import MlflowServer, notice, notices

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("mlflow")]


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with MlflowServer(tmp_path_factory.mktemp("mlflow")) as server:
        server.wait_until_ready()
        yield server


def run_with(mlflow, job, last_step, index=0):
    def found():
        runs = mlflow.runs(job)[index:]
        return runs and last_step in dict(mlflow.history(runs[0])) and runs[0]

    return wait_for(found)


def ended_runs(mlflow, job, *statuses):
    return wait_for(lambda: tuple(x["status"] for x in (mlflow.runs(job))) == statuses and mlflow.runs(job))


def resumed(served, job, overrides):
    job.resume(overrides)
    served.gang(job, "prepare").prepare()
    return served.gang(job)


def test_a_run_has_the_spec_and_every_value_under_names_that_mlflow_takes(tmp_path, mlflow):
    odd = {"a b": 1.0, "top@1": 2.0, "top#1": 3.0, "../up": 4.0, "x" * 300: 5.0}
    wide = {f"m{number}": 0.0 for number in range(1_100)}
    with serving(tmp_path, hosts={mlflow.host}) as served:
        job = served.finished(
            Started(0),
            Evaluated(9.0),
            step(1, 8.0, metrics=odd),
            step(2, math.nan, eval_loss=7.0, metrics=wide),
            name="it's <b>",
            tags=["a+b"],
            tracking={"mlflow": {"url": f"{mlflow.url}/", "experiment": "o'clock"}},
            environment={
                "variables": {"INDEX": "https://me:hunter2hunter2@pypi.invalid/", "LONG": "é" * 7_000}
            },
        )
        link = notice(job, "MLflow run: ")
        job.delete()  # It waits for the tracker.
    (run,) = mlflow.runs(job)

    assert link == f"MLflow run: {mlflow.url}/#/experiments/{run['experiment_id']}/runs/{run['run_id']}"
    assert (run["status"], run["run_name"], run["tags"]["mlflow.user"]) == ("FINISHED", "it's <b>", "admin")
    assert (run["params"]["model.width"], run["params"]["tags"]) == ("32", '["a+b"]')
    assert run["params"]["environment.variables.INDEX"] == "https://[CREDENTIALS]@pypi.invalid/"
    assert mlflow.history(run) == [(1, 8.0), (2, "NaN")]
    assert mlflow.history(run, "eval_loss") == [(0, 9.0), (2, 7.0)]
    own = [name for name in run["metrics"] if name.startswith("metrics.")]
    assert len(own) == len(odd) + len(wide)


def test_rows_whose_answer_was_lost_are_not_sent_again_after_a_rollback(tmp_path, mlflow, monkeypatch):
    cluster, call = FakeCluster(), processes.Sender.call

    async def losing_answers(sender, run, verb, **arguments):
        answer = await call(sender, run, verb, **arguments)
        if verb == "log":
            raise processes.SendError("Connection reset by peer")
        return answer

    with serving(tmp_path, cluster, {mlflow.host}) as served, monkeypatch.context() as patch:
        patch.setattr(processes.Sender, "call", losing_answers)
        job, gang = served.start(tracking={"mlflow": mlflow.url})
        gang.emit(Started(0), step(1, 8.0), Saved(1, "/c/1", 1, [1]), step(2, 7.0), step(3, 6.0))
        run_with(mlflow, job, 3)
    gang.emit(Exited(-9))
    with serving(tmp_path, cluster, {mlflow.host}) as served:
        job = served.client.job(job.id)
        wait_for(lambda: job.status().attempt == 2)
        (gang := served.gang(job)).emit(Started(1), step(2, 7.01), step(3, 6.01), step(4, 5.0), at=1e9)
        gang.finish(10)
        (run,) = ended_runs(mlflow, job, "FINISHED")

        assert sum("MLflow run" in text for text in notices(job)) == 1
    assert mlflow.history(run) == [(1, 8.0), (2, 7.0), (3, 6.0), (4, 5.0)]


def test_a_resume_keeps_its_run_unless_it_repeats_steps_with_other_settings(tmp_path, mlflow):
    with serving(tmp_path, FakeCluster(embedded=False), {mlflow.host}) as served:
        job, gang = served.start(tracking={"mlflow": mlflow.url})

        def stop(gang, last_step, index=0):
            run_with(mlflow, job, last_step, index)
            job.stop(now=True)
            gang.obey_kill()
            job.wait(60)

        gang.emit(Started(0), step(1, 8.0), Saved(1, "/c/1", 1, [1]), step(2, 7.0))
        stop(gang, 2)
        ended_runs(mlflow, job, "KILLED")
        gang = resumed(served, job, {"priority": 3})
        gang.emit(Started(1), step(2, 7.0), step(3, 6.0), Saved(3, "/c/3", 1, [3]))
        stop(gang, 3)
        gang = resumed(served, job, {"optimizer.learning_rate": 0.5})
        gang.emit(Started(3), step(4, 50.0), step(5, 60.0))
        stop(gang, 5)
        assert len(mlflow.runs(job)) == 1
        gang = resumed(served, job, {"optimizer.learning_rate": 0.01})
        gang.emit(Started(3), step(4, 5.0))
        gang.finish(10)
        first, second = ended_runs(mlflow, job, "KILLED", "FINISHED")

        assert notice(job, "so it gets a new run")
    assert mlflow.history(first) == [(1, 8.0), (2, 7.0), (3, 6.0), (4, 50.0), (5, 60.0)]
    assert (first["params"]["priority"], first["tags"]["now.priority"]) == ("0", "3")
    assert first["tags"]["now.optimizer.learning_rate"] == "0.5"
    assert mlflow.history(second) == [(1, 8.0), (2, 7.0), (3, 6.0), (4, 5.0)]
    assert second["params"]["optimizer.learning_rate"] == "0.01"


def test_a_server_that_hangs_holds_up_no_job_and_no_other_server(tmp_path, mlflow, listener):
    listener.may_answer.clear()
    with serving(tmp_path, hosts={mlflow.host, listener.host}) as served:
        stuck, gang = served.start(tracking={"mlflow": listener.url})
        wait_for(lambda: listener.requests)
        other = served.finished(Started(0), step(1, 8.0), tracking={"mlflow": mlflow.url})
        gang.emit(Started(0), step(1))
        gang.finish(10)

        assert stuck.wait(60).state == "succeeded"
        assert mlflow.history(*ended_runs(mlflow, other, "FINISHED")) == [(1, 8.0)]
        assert len(listener.requests) == 1


def test_a_job_that_ended_while_the_server_was_away_is_sent_by_the_next_service(tmp_path, mlflow):
    mlflow.signal(signal.SIGSTOP)
    try:
        with serving(tmp_path, hosts={mlflow.host}) as served:
            job = served.finished(Started(0), step(1, 8.0), step(2, 7.0), tracking={"mlflow": mlflow.url})
    finally:
        mlflow.signal(signal.SIGCONT)
    with serving(tmp_path, hosts={mlflow.host}):
        assert mlflow.history(*ended_runs(mlflow, job, "FINISHED")) == [(1, 8.0), (2, 7.0)]
