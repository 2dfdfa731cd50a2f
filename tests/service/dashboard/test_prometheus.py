"""Against a real Prometheus and promtool."""

import contextlib
import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from meshwright.events import Exited, Failed, Progress, Saved, Started
from meshwright.launch import free_port
from meshwright_service.dashboard import prometheus, viewing_key
from meshwright_service.jobs import vitals
from meshwright_service.scheduler import Scheduler, reconciler
from tests.service.fakes import GRPO, TOKEN, step, wait_for

MONITORING = Path(__file__).parents[3] / "deploy" / "monitoring"
NAME = 'a "name" \\ with {braces}'


@pytest.fixture
def job(served, monkeypatch):
    """One that runs with a straggler, after another has failed."""
    monkeypatch.setattr(vitals, "_LEAST_STALE_SECONDS", 3600)  # Its step must last until Prometheus is up.
    failing, gang = served.start()
    gang.emit(Failed("not_finite", "NaN"), Exited(1))
    failing.wait(60)
    job, gang = served.start(name=NAME, resources={"hosts": 2}, **GRPO)
    gang.emit(Progress("stepping", 4, step_seconds=1.0, host_seconds=0.75), rank=1)
    gang.emit(Started(0), Progress("stepping", 4, step_seconds=1.0), Saved(2, "/2", 1, [2]))
    measures = {"mfu": 0.4, "step_seconds": 0.5, "memory_bytes": 2**30, "expert_imbalance": {0: 1.5}}
    gang.emit(step(4, 2.5, eval_loss=3.0, metrics={"reward": 0.25}, **measures))
    wait_for(lambda: job.status().step == 4)
    return job


def promtool(*arguments, **options):
    if shutil.which("promtool") is None:
        pytest.skip("needs promtool and prometheus on PATH")
    result = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_metric_is_given_and_the_rules_and_panels_use_no_other(job, owner):
    families = {
        each.name: each.samples for each in text_string_to_metric_families(owner.get("/metrics").text)
    }
    known = {f"meshwright_{name}" for name in prometheus.GAUGES}
    assert known - families.keys() == {"meshwright_certificate_expiry_timestamp_seconds"}
    assert [each.value for each in families["meshwright_job_reward"]] == [0.25]
    (left,) = families["meshwright_job_remaining_seconds"]
    assert (left.labels, left.value) == ({"job_id": job.id, "job_name": NAME}, 3.0)
    assert [(each.labels["rank"], each.value) for each in families["meshwright_job_straggler_ratio"]] == [
        ("1", 0.75)
    ]
    for path in MONITORING.iterdir():
        assert set() < set(re.findall(r"meshwright_\w+", path.read_text())) <= known


def test_a_stale_step_has_an_age_and_no_speed(job, owner, monkeypatch):
    monkeypatch.setattr(vitals, "_LEAST_STALE_SECONDS", 0)
    monkeypatch.setattr(vitals, "_STALE_STEPS", 0)
    families = text_string_to_metric_families(owner.get("/metrics").text)
    given = {family.name.removeprefix("meshwright_job_") for family in families}
    assert {"step_age_seconds", "loss", "gradient_norm", "memory_bytes"} <= given
    assert not given & {
        "tokens_per_second",
        "mfu_ratio",
        "step_seconds",
        "remaining_seconds",
        "straggler_ratio",
    }


def test_the_health_check_fails_while_the_scheduler_does(stranger, monkeypatch):
    monkeypatch.setattr(prometheus, "_STUCK_SECONDS", 0.3)
    monkeypatch.setattr(reconciler, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(reconciler, "_IDLE_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "reconcile", lambda self: 1 / 0)
        wait_for(lambda: stranger.get("/healthz").status_code == 503)
    wait_for(lambda: stranger.get("/healthz").status_code == 200)


@pytest.mark.system
def test_promtool_accepts_the_metrics_and_the_rules_and_they_fire_when_they_should(job, owner):
    promtool("check", "metrics", input=owner.get("/metrics").text)
    promtool("check", "rules", MONITORING / "alerts.yaml")
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yaml"))


@pytest.mark.system
def test_prometheus_scrapes_the_service_as_the_guide_says_and_answers_every_panel(served, job, tmp_path):
    guide = (MONITORING.parents[1] / "docs/guides/monitoring.md").read_text()
    config = re.search(r"```yml\n(.*?)```", guide, re.S)[1].replace("scheme: https", "scheme: http")
    config = config.replace("train.example.com:7451", served.ports.dashboard_url.split("/")[2])
    (tmp_path / "prometheus.yml").write_text(
        "global: {evaluation_interval: 1s}\n" + config.replace("15s", "1s")
    )
    (tmp_path / "view-token").write_text(viewing_key(TOKEN))
    shutil.copy(MONITORING / "alerts.yaml", tmp_path)
    promtool("check", "config", tmp_path / "prometheus.yml")
    address = f"127.0.0.1:{free_port('127.0.0.1')}"
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]

    def ask(expression):
        with contextlib.suppress(httpx.TransportError):
            query = {"query": expression, "time": time.time()}
            if (
                response := httpx.get(f"http://{address}/api/v1/query", params=query, trust_env=False)
            ).is_success:
                return response.json()["data"]["result"]
        return None

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            (loss,) = wait_for(lambda: ask("meshwright_job_loss"))
            assert (loss["metric"]["job_name"], loss["value"][1]) == (NAME, "2.5")
            assert ask('up{job="meshwright"} == 1')
            for panel in json.loads((MONITORING / "grafana.json").read_text())["panels"]:
                assert all(ask(target["expr"].replace("$job_id", ".*")) for target in panel["targets"]), panel
            wait_for(lambda: ask('ALERTS{alertname="MeshwrightJobFailed", alertstate="firing"}'))
        finally:
            server.kill()
