"""What a release wrote opens whole, and its jobs go on as they would have under that release."""

import contextlib
import io
import itertools
import json
import os
import sqlite3
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import meshwright as mw
from meshwright.storage import CheckpointDirectory
from meshwright_client import ServiceError
from meshwright_service.store import Store
from tests.end_to_end.processes import Serve, one_cluster_at_a_time, tiny_job, write_job
from tests.release.make import NEXT_STEPS, ROOT, account_of, run_to, stopped
from tests.service.fakes import FakeCluster, cpu_node, serving

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
TOKEN = "xW-3cO0kq_5mYb1uHfT8sLr2NdA7vEzJgP4iK9oUy6Q"
"""Of the form that the release wrote to the home's `token`. The archive has none."""


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def accounts(request, tmp_path):
    """Unpacks a release's files into `tmp_path`, and changes only the store's paths to match."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    with contextlib.closing(sqlite3.connect(tmp_path / "home" / "store.sqlite")) as store, store:
        texts = """SELECT t.name, c.name FROM sqlite_schema t, pragma_table_info(t.name) c
            WHERE t.type = 'table' AND c.type = 'TEXT'"""
        for table, column in store.execute(texts).fetchall():
            store.execute(
                f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (str(ROOT), str(tmp_path))
            )
    return json.loads((tmp_path / "accounts.json").read_text().replace(str(ROOT), str(tmp_path)))


def as_far_as(now, then):
    """`now` without the fields that the release did not have."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_far_as(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_far_as, now, then))
    return now


def test_every_job_opens_with_its_status_spec_history_logs_and_checkpoints(accounts, tmp_path):
    with contextlib.closing(Store(tmp_path / "home" / "store.sqlite")) as store:
        assert [(job.name, job.state) for job in store.live_jobs()] == [
            ("interrupted", "restarting"),
            ("queued", "queued"),
        ]
        assert store.code(accounts["task"]["status"]["id"]).startswith(b"PK")
    # The one host goes to the interrupted job again, so that the other stays queued.
    with serving(tmp_path / "home", FakeCluster([cpu_node(cpus=1)])) as served:
        assert {status.name for status in served.client.jobs()} == {*accounts, "interrupted"}
        for then in accounts.values():
            then.pop("next_losses", None)
            assert as_far_as(account_of(served.client.job(then["status"]["id"])), then) == then


def test_the_first_admin_owns_every_job_and_has_used_what_their_history_says(accounts, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "home" / "store.sqlite")) as store:
        changes = store.execute(
            "SELECT time, body FROM events WHERE kind = 'state' ORDER BY job, time"
        ).fetchall()
    # Each job had one attempt at most, on one `cpu` host, which it held in these states.
    held = [
        later - time
        for (time, body), (later, _) in itertools.pairwise(changes)
        if json.loads(body)["state"] in ("starting", "running", "stopping")
    ]
    # With no host, no job adds to that.
    with serving(tmp_path / "home", FakeCluster([cpu_node(cpus=0)], embedded=False)) as served:
        assert [(user.name, user.role) for user in served.client.users.list()] == [("admin", "admin")]
        assert [status.owner for status in served.client.jobs()] == ["admin"] * 8
        (used,) = served.client.usage(days=36_500).users
        assert (used.name, used.jobs) == ("admin", 6)  # `failed` and `queued` never had a host.
        assert used.by_accelerator == {"cpu": pytest.approx(sum(held) / 3600)}
        assert 0 < used.goodput < 1

        ada, first = served.member("ada"), accounts["succeeded"]["status"]
        with pytest.raises(ServiceError, match="This belongs to admin"):
            ada.job(first["id"]).delete()
        with pytest.raises(ServiceError, match="admin keeps checkpoints in"):
            ada.submit(tiny_job(hosts=1, checkpoint={"directory": first["checkpoint_directory"]}))


def test_every_checkpoint_is_whole_and_restores(accounts, tmp_path):
    folders = (tmp_path / "home" / "checkpoints").iterdir()
    checkpoints = [each for folder in folders for each in CheckpointDirectory(folder).checkpoints()]
    assert len(checkpoints) == 7
    for checkpoint in checkpoints:
        checkpoint.verify()
        assert mw.restore(str(checkpoint.path))


@pytest.mark.slow
@pytest.mark.processes
@one_cluster_at_a_time
def test_stopped_jobs_resume_to_the_releases_losses_and_waiting_ones_run(accounts, tmp_path):
    with Serve(tmp_path / "home", "--cpu-hosts", "1") as serve:
        jobs = {status.name: serve.client.job(status.id) for status in serve.client.jobs()}
        interrupted = jobs["interrupted"]
        rows = stopped(run_to(interrupted, interrupted.status().step + 1)).metrics()
        assert [row.step for row in rows] == list(range(1, len(rows) + 1))
        assert jobs["queued"].wait(300).state == "succeeded"
        assert [row.loss for row in jobs["queued"].metrics()] == pytest.approx(
            [row["loss"] for row in accounts["succeeded"]["metrics"]], rel=1e-5
        )
        for name in ("model", "lora", "task"):
            step = accounts[name]["status"]["step"]
            assert jobs[name].resume().notes == ()
            rows = stopped(run_to(jobs[name], step + NEXT_STEPS)).metrics()[step : step + NEXT_STEPS]
            assert [row.loss for row in rows] == pytest.approx(accounts[name]["next_losses"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.processes
@one_cluster_at_a_time
def test_the_releases_own_client_and_commands_work_with_its_token(accounts, request, tmp_path):
    commit, old = request.node.callspec.id, tmp_path / "release"
    folders = ["protos", "service", "trainer"]
    sources = subprocess.run(
        ["git", "archive", commit, *folders], cwd=Path(__file__).parents[2], capture_output=True
    )
    if sources.returncode:
        pytest.skip(f"needs commit {commit} in the clone's history")
    with tarfile.open(fileobj=io.BytesIO(sources.stdout)) as archive:
        archive.extractall(old, filter="data")
    paths = os.pathsep.join(str(old / name) for name in folders)
    variables = os.environ | {"PYTHONPATH": paths, "MESHWRIGHT_HOME": str(tmp_path / "home")}
    (tmp_path / "home" / "token").write_text(f"{TOKEN}\n")

    def as_released(*arguments):
        output = subprocess.check_output(
            [sys.executable, *arguments], env=variables, cwd=tmp_path, timeout=240
        )
        return [json.loads(line) for line in output.splitlines()]

    with Serve(tmp_path / "home", "--cpu-hosts", "1") as serve:
        assert (tmp_path / "home" / "token").read_text() == f"{TOKEN}\n"
        for status in as_released("-m", "meshwright_service.cli", "list", "--json"):
            if not status["ended"]:
                as_released("-m", "meshwright_service.cli", "stop", "--now", "--json", status["id"])
        (seen,) = as_released(
            Path(__file__).with_name("old_client.py"), write_job(tmp_path, tiny_job(hosts=1))
        )
        actions = [(each.user, each.act) for each in serve.client.users.actions()][::-1]

    assert Path(seen["from"]).is_relative_to(old)
    for name in accounts.keys() - {"queued"}:
        accounts[name].pop("next_losses", None)
        assert as_far_as(seen["accounts"][name], accounts[name]) == accounts[name]
    assert (seen["nodes"], seen["new"]) == (
        1,
        {"fits": True, "state": "succeeded", "is_whole": True, "saved": True},
    )
    assert actions == [("admin", act) for act in ("stop", "stop", "submit", "stop", "resume", "delete")]
