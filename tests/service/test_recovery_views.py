"""What the client, the commands and the dashboard show of priority, elastic size, retries and nodes."""

import contextlib
import dataclasses
import json
import time

import httpx
import pytest

from meshwright.spec import parse_job, resolve, resolve_resources
from meshwright_service.cli import control, views
from meshwright_service.jobs import Jobs
from meshwright_service.store import Job, Recovery, State, StateChange, Store, StoredCheckpoint, Update
from tests.service.fakes import TOKEN, FakeCluster, cpu_node, document, serving


@pytest.fixture
def served(tmp_path, monkeypatch):
    """With an ended job `j` that had 1 of its 2 hosts, and with two faults on node b."""
    full, small = (
        resolve(
            resolve_resources(
                parse_job(
                    document(
                        priority=7,
                        resources={"accelerator": "cpu", "hosts": hosts},
                        checkpoint={"directory": "/c"},
                    )
                )
            )
        )
        for hosts in (2, 1)
    )
    recovery = Recovery(full_spec=full.document(), retries=2)
    job = Job("j", document(), small.document(), "/c", 1.0, 1.0, State.STOPPED, recovery=recovery)
    with contextlib.closing(Store(tmp_path / "store.sqlite")) as store:
        update = Update(job, time.time(), blamed=["b", "b", "a"])
        update.add(StateChange(State.RUNNING, "A host was lost.", "host_lost"))
        store.create(update)
    nodes = [cpu_node("a"), cpu_node("b"), dataclasses.replace(cpu_node("c"), draining=True)]
    with serving(tmp_path, FakeCluster(nodes)) as served:
        monkeypatch.setenv("MESHWRIGHT_ADDRESS", served.ports.api_address)
        monkeypatch.setenv("MESHWRIGHT_TOKEN", TOKEN)
        yield served


def lines(capfd):
    return [" ".join(line.split()) for line in capfd.readouterr().out.splitlines()]


def test_a_job_shows_its_priority_hosts_and_retries(served, capfd):
    views.status("j", json_output=False)
    assert {"priority 7", "hosts 1 of the 2 asked for", "retries 2 of 5 used"} <= set(lines(capfd))
    views.list_jobs(json_output=False)
    assert lines(capfd)[1] == "j tiny stopped 0/10 - 1/2 7"
    expected = {"priority": 7, "hosts": 1, "requested_hosts": 2, "retries": 2, "max_retries": 5}
    assert vars(served.client.job("j").status()).items() >= expected.items()
    with httpx.Client(base_url=served.ports.dashboard_url, trust_env=False) as browser:
        browser.post("/", data={"token": TOKEN})
        assert "1 of 2 hosts" in browser.get("/").text
        page = browser.get("/jobs/j").text
    assert all(part in page for part in ("priority 7", "1 of 2 hosts with", "2 of 5 retries used"))


def test_watching_shows_why_a_running_job_restarted(served, capfd):
    assert control.watch("j", json_output=False) == 0
    assert lines(capfd)[0] == "Running: A host was lost."


def test_the_cluster_shows_avoided_and_draining_nodes(served, capfd):
    views.cluster(json_output=False)
    assert [line.split()[5] for line in lines(capfd)] == ["STATE", "ready", "avoided", "draining"]


def test_verifying_fails_if_any_checkpoint_is_damaged(served, capfd, monkeypatch):
    async def checkpoints(self, caller, job_id, verify=False):
        return [StoredCheckpoint(1, "/c/1", 5), StoredCheckpoint(2, "/c/2", 5, "A bit is wrong." * verify)]

    monkeypatch.setattr(Jobs, "checkpoints", checkpoints)
    assert views.checkpoints("j", verify=True, json_output=False) == 1
    assert lines(capfd)[1:] == ["1 5 bytes /c/1 ok", "2 5 bytes /c/2 A bit is wrong."]
    assert views.checkpoints("j", verify=True, json_output=True) == 1
    assert [json.loads(line)["damage"] for line in lines(capfd)] == [None, "A bit is wrong."]
    assert views.checkpoints("j", verify=False, json_output=False) == 0
