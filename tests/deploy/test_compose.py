"""The Compose file as Compose reads it, with a test machine for each container."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.deploy.images import container, instructions
from tests.deploy.machines import Network
from tests.deploy.programs import need
from tests.end_to_end.processes import one_cluster_at_a_time, tiny_job

pytestmark = pytest.mark.system

HOSTS = {"head": "10.0.0.2", "worker-0": "10.0.0.3", "worker-1": "10.0.0.4", "prometheus": "10.0.0.5"}
HOSTS["service"] = "10.0.0.6"


def config(file):
    need("docker-compose")
    command = ["docker-compose", "--file", file, "config", "--format", "json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def mounts(project, service, folder):
    found = []
    for each in service.get("volumes", []):
        source = Path(each["source"]) if each["type"] == "bind" else folder / f"volume-{each['source']}"
        if each["type"] == "volume":
            source.mkdir(exist_ok=True)
        found.append((source, each["target"], "ro" if each.get("read_only") else "rw"))
    for each in service.get("secrets", []):
        found.append((project["secrets"][each["source"]]["file"], f"/run/secrets/{each['source']}", "ro"))
    return found


def test_each_image_is_a_stage_of_the_dockerfile_that_does_not_run_as_root(checkout, monkeypatch):
    monkeypatch.setenv("IMAGE", "registry.example.com/meshwright")
    assert sorted(config(checkout / "deploy/images/compose.yaml")["services"]) == ["cpu", "cuda", "tpu"]
    monkeypatch.setenv("COMPOSE_PROFILES", "efa")
    services = config(checkout / "deploy/images/compose.yaml")["services"]
    assert "efa" in services
    for tag, service in services.items():
        build = service["build"]
        assert service["image"] == f"registry.example.com/meshwright:{tag}"
        assert (build["context"], build["dockerfile"]) == (str(checkout), "deploy/images/Dockerfile")
        steps = instructions(build["target"])
        assert dict(steps)["USER"] == "1000:1000"
        assert any(f".[{tag}]" in text for _, text in steps) == (tag in ("cuda", "tpu"))


def test_only_the_service_has_the_token_and_no_port_leaves_the_machine(checkout):
    services = config(checkout / "deploy/compose/compose.yaml")["services"]
    token = (checkout / "deploy/secrets/token").read_text().strip()
    assert [name for name, service in services.items() if token in json.dumps(service)] == ["service"]
    assert [each["source"] for each in services["prometheus"]["secrets"]] == ["service.pem", "view-token"]
    ports = {(x["host_ip"], x["target"]) for service in services.values() for x in service.get("ports", [])}
    assert ports == {("127.0.0.1", port) for port in (7450, 7451, 9090)}


def test_the_service_shares_no_namespace_volume_or_key_with_a_container_of_rays(checkout):
    services = config(checkout / "deploy/compose/compose.yaml")["services"]
    service = services.pop("service")
    assert not {"pid", "ipc", "network_mode", "volumes_from"} & service.keys()
    assert [each["source"] for each in service["volumes"]] == ["home"]
    assert not re.search(r'"home"|service\.key|service:service', json.dumps(services))


def test_a_worker_has_minutes_to_save_and_stops_before_the_service(checkout):
    worker = config(checkout / "deploy/compose/compose.yaml")["services"]["worker"]
    assert worker["stop_grace_period"] == "10m0s"
    assert worker["environment"]["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] == "570"
    assert "service" in worker["depends_on"]


@pytest.mark.processes
@one_cluster_at_a_time
def test_the_containers_train_a_job_that_cannot_reach_the_service_and_prometheus_scrapes_them(
    checkout, tmp_path
):
    need("prometheus", "curl")
    project = config(checkout / "deploy/compose/compose.yaml")
    services = project["services"]
    with Network(tmp_path, HOSTS) as network:

        def up(kind, name=None, **options):
            service = services[kind]
            options["mounts"] = mounts(project, service, tmp_path)
            machine = container(network, name or kind, service["image"], service["environment"], **options)
            machine.start(service["command"], restart=service["restart"] == "unless-stopped")
            if "healthcheck" in service:
                machine.until(service["healthcheck"]["test"][1:])
            return machine

        head = up("head")
        workers = [up("worker", f"worker-{n}") for n in range(services["worker"]["deploy"]["replicas"])]
        shared = {"network_mode": ["net", "uts"], "pid": ["pid"]}
        shares = [x for key in shared if services["relay"].get(key) == "service:head" for x in shared[key]]
        up("relay", beside=head, shares=shares)
        service = up("service")
        prometheus = network.add("prometheus", mounts=mounts(project, services["prometheus"], tmp_path))
        prometheus.run("chown nobody /prometheus")
        prometheus.user = 65534
        prometheus.start(["prometheus", *services["prometheus"]["command"]])

        service.write("/tmp/job.json", json.dumps(tiny_job(steps=3)))
        service.until("meshwright cluster --json", lambda *nodes: len(nodes) == 3)
        job, *steps = service.objects("meshwright submit /tmp/job.json --follow --json")
        assert [row["step"] for row in steps] == [1, 2, 3]
        assert list(tmp_path.glob(f"volume-storage/checkpoints/{job['id']}/*/step-000000003/manifest.json"))
        assert (tmp_path / "volume-home/store.sqlite").exists()
        # The service has no such volume, so the relay must have read the files.
        (saved,) = service.objects(f"meshwright checkpoints {job['id']} --verify --json")
        assert (saved["step"], saved["damage"]) == (3, None)

        assert service.within_reach() == ["environment", "home", "key", "memory"]
        assert workers[0].within_reach("head:6379") == {each.address: [] for each in (head, *workers)}

        ask = "curl --fail --silent --get http://127.0.0.1:9090/api/v1/"
        is_up = """query --data-urlencode 'query=up{job="meshwright"} == 1'"""
        prometheus.until(ask + is_up, lambda answer: answer["data"]["result"])
        assert prometheus.objects(ask + "rules")[0]["data"]["groups"]
