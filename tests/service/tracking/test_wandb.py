"""W&B's own library, always offline, behind a real service whose workers say what the test tells them to."""

import math

import psutil
import pytest

from meshwright.events import Evaluated, Exited, Saved, Started
from tests.service.fakes import FakeCluster, serving, step, wait_for
from tests.service.tracking.servers import OfflineRun, notice, notices

pytestmark = pytest.mark.slow
OFFLINE = {"wandb": {"project": "lab", "offline": True}}


def finished_run(folder):
    return wait_for(lambda: (run := OfflineRun(folder)).exit_codes and run)


def test_one_file_holds_each_step_once_after_restarts_of_the_worker_the_sender_and_the_service(tmp_path):
    home, cluster = tmp_path / "home", FakeCluster()
    with serving(home, cluster) as served:
        job, gang = served.start(tracking=OFFLINE, tags=["vision"], optimizer={"learning_rate": 0.02})
        folder = home / "wandb" / job.id
        gang.emit(
            Started(0), Evaluated(9.0), step(1, 8.0), step(2, 7.0), Saved(2, "/c/2", 1, [2]), step(3, 6.0)
        )
        wait_for(lambda: len(OfflineRun(folder).rows) == 4)
        gang.emit(Exited(-9))
        wait_for(lambda: job.status().attempt == 2)
        (gang := served.gang(job)).emit(Started(2), step(3, 6.0), step(4, 5.0))
        wait_for(lambda: len(OfflineRun(folder).rows) >= 5)
        assert OfflineRun(folder).history() == [(1, 8.0), (2, 7.0), (3, 6.0), (4, 5.0)]

        (sender,) = (x for x in psutil.Process().children() if "meshwright_service.senders" in x.cmdline())
        sender.kill()
        gang.emit(step(5, 4.0))
        notice(job, "tracking.wandb works again.")
    gang.emit(step(6, math.inf, eval_loss=3.0, metrics={"top.1": 0.5}, expert_imbalance={2: 1.5}))
    with serving(home, cluster) as served:
        gang.finish(10)
        run = finished_run(folder)
        assert f"W&B files: {run.files[0].parent}" in notices(served.client.job(job.id))

    assert len(run.files) == 1
    assert run.history() == [(1, 8.0), (2, 7.0), (3, 6.0), (4, 5.0), (5, 4.0), (6, math.inf)]
    assert run.history("eval_loss") == [(0, 9.0), (6, 3.0)]
    assert (run.rows[-1]["metrics/top.1"], run.rows[-1]["expert_imbalance/2"]) == (0.5, 1.5)
    assert run.rows[1]["_timestamp"] == 2  # A fake worker's clock counts its events.
    about = run.runs[-1]
    assert (about.run_id, about.project, about.display_name, about.tags) == (
        job.id,
        "lab",
        "tiny",
        ["vision"],
    )
    assert run.config["optimizer"]["learning_rate"] == 0.02
    assert run.exit_codes == [0]


def test_jobs_that_share_a_sender_keep_their_rows_apart_and_a_webhook_out_of_them(tmp_path, listener):
    with serving(tmp_path, hosts={listener.host}) as served:
        sections = {"tracking": OFFLINE, "recovery": {"max_retries": 0}}
        good, first = served.start(**sections, notify=f"{listener.url}/s3cr3t-path")
        bad, second = served.start(**sections)
        first.emit(Started(0), *(step(number, 1 / number) for number in range(1, 451)))
        second.emit(Started(0), step(1, 2.0), Exited(1))
        first.finish(450)
        runs = [finished_run(tmp_path / "wandb" / job.id) for job in (good, bad)]

    assert runs[0].history() == [(number, 1 / number) for number in range(1, 451)]
    assert (runs[1].history(), runs[1].exit_codes) == ([(1, 2.0)], [1])
    files = [file for file in (tmp_path / "wandb").rglob("*") if file.is_file()]
    assert not any(b"s3cr3t" in file.read_bytes() for file in files)
