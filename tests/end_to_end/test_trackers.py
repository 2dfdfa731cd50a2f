"""Real workers, a real MLflow server on loopback, W&B's offline files and a webhook."""

import os
import signal
import time

import pytest

from tests.end_to_end.processes import Serve, one_cluster_at_a_time, tiny_job, wait_past, write_job
from tests.service.command_line import meshwright
from tests.service.fakes import wait_for
from tests.service.tracking.servers import Listener, MlflowServer, OfflineRun, notice

pytestmark = [pytest.mark.processes, one_cluster_at_a_time]
EVERY = 25


@pytest.mark.system
@pytest.mark.parametrize("outage", [3, pytest.param(60, marks=pytest.mark.exhaustive)])
def test_trackers_hold_one_row_a_step_after_a_killed_worker_and_an_outage(tmp_path, outage):
    with (
        MlflowServer(tmp_path) as mlflow,
        Listener() as hook,
        Serve(tmp_path / "home", "--allow-host", f"{mlflow.host},{hook.host}") as service,
    ):
        tracking = {"mlflow": mlflow.url, "wandb": {"offline": True}}
        document = tiny_job(hosts=1, tracking=tracking, notify=hook.url)
        job = service.client.submit(document, {"training.log_every_steps": EVERY})
        folder = tmp_path / "home" / "wandb" / job.id
        mlflow.wait_until_ready()
        wait_past(job, EVERY)
        job.stop()  # Its checkpoint is the only one, so the kill undoes steps that both trackers have.
        saved = job.wait(120).step
        job.resume()

        def sent():
            histories = [*map(mlflow.history, mlflow.runs(job)), OfflineRun(folder).history()]
            return min(max(dict(history), default=0) for history in histories)

        wait_for(lambda: sent() > saved + 2 * EVERY)
        mlflow.kill()
        back_at = time.monotonic() + outage
        os.kill(job.status().workers[0].pid, signal.SIGKILL)
        killed = wait_for(lambda: (status := job.status()).attempt == 3 and status)
        # It trains on with no server, and past all that it had done before.
        wait_past(job, killed.step + 4 * EVERY, attempt=3)
        notice(job, "tracking.mlflow: Connection refused.")
        time.sleep(max(back_at - time.monotonic(), 0))
        mlflow.start()
        job.stop()
        job.wait(120)
        mlflow.wait_until_ready()
        wait_for(lambda: mlflow.runs(job)[0]["status"] == "KILLED" and OfflineRun(folder).exit_codes, 300)

        rows = [(row.step, row.loss) for row in job.metrics()]
        (run,), files = mlflow.runs(job), OfflineRun(folder)
        assert [step for step, _ in rows] == list(range(EVERY, rows[-1][0] + 1, EVERY))
        assert mlflow.history(run) == rows
        assert [step for step, _ in mlflow.history(run, "tokens_per_second")] == [step for step, _ in rows]
        assert (len(files.files), files.history()) == (1, rows)
        assert [message["event"] for message in hook.accepted] == ["stopped", "restarted", "stopped"]
        assert notice(job, "tracking.mlflow works again.")


@pytest.mark.slow
def test_run_allows_its_jobs_own_hosts_and_leaves_once_all_is_delivered(tmp_path):
    with Listener() as hook:
        job = tiny_job(3, hosts=1, tracking={"wandb": {"offline": True}}, notify=f"{hook.url}/s3cr3t")
        result = meshwright("run", write_job(tmp_path, job), MESHWRIGHT_HOME=tmp_path)

    assert result.returncode == 0, result.stderr
    run = OfflineRun(tmp_path / "wandb")
    assert ([step for step, _ in run.history()], run.exit_codes) == ([1, 2, 3], [0])
    assert f"W&B files: {run.files[0].parent}" in result.stdout
    assert [message["event"] for message in hook.accepted] == ["succeeded"]
    written = [file.read_bytes() for file in (tmp_path / "checkpoints").rglob("*") if file.is_file()]
    assert any(hook.url.encode() in data for data in written)
    assert not any(b"s3cr3t" in data for data in written)
