"""The cluster file. Its start commands run on test machines, whose `ray stop` sees no other process."""

import sys

import psutil
import pytest
import yaml

from tests.deploy.guide import ROOT, Block
from tests.deploy.machines import Network
from tests.end_to_end.processes import one_cluster_at_a_time

pytestmark = [pytest.mark.system, pytest.mark.processes, one_cluster_at_a_time]

# The tests may lack the right to raise a limit, so this lowers it.
SUDO = """#!/bin/bash
[[ $1 == --non-interactive ]] && shift && exec "${@/unlimited/12288}"
"""


def test_the_cluster_file_is_valid_and_its_commands_start_a_cluster(tmp_path):
    from ray.autoscaler._private.util import prepare_config, validate_config, with_envs

    config = prepare_config(yaml.safe_load((ROOT / "deploy/ray/cluster.yaml").read_text()))
    validate_config(config)
    (kind,) = config["available_node_types"].values()
    assert kind["min_workers"] == len(config["provider"]["worker_ips"])
    hosts = {"head": config["provider"]["head_ip"], "worker": config["provider"]["worker_ips"][0]}
    variables = {"RAY_HEAD_IP": hosts["head"], "RAY_AUTH_MODE": config["auth_mode"]}
    # The head would otherwise try to reach its workers over SSH.
    alone = config | {"provider": config["provider"] | {"worker_ips": []}, "max_workers": 0}
    del alone["available_node_types"]
    with Network(tmp_path, hosts) as network:
        machines = {name: network.add(name) for name in hosts}
        machines["head"].write("/home/admin/ray_bootstrap_config.yaml", yaml.safe_dump(prepare_config(alone)))
        for name, machine in machines.items():
            machine.path("/home/admin/meshwright-env").symlink_to(sys.prefix)
            machine.write("/home/admin/.ray/auth_token", "a-token-for-ray", 0o600)
            machine.write("/home/admin/.ssh/meshwright", "", 0o600)
            machine.write("/stand-ins/sudo", SUDO, 0o755)
            for command in with_envs(config[f"{name}_start_ray_commands"], variables):
                machine.run(command)
        # In place of a tunnel, it has the head's network and nothing else of it.
        laptop = network.add("laptop", beside=machines["head"], shares=["net"])
        laptop.write("/home/admin/.ray/auth_token", "a-token-for-ray", 0o600)
        laptop.until(": </dev/tcp/localhost/7452")
        laptop.start(Block.SERVE_BY_TUNNEL.text.replace("gs://my-bucket", "/tmp/my-bucket"))

        nodes = laptop.until("meshwright cluster --json", lambda *nodes: len(nodes) == 2)

        assert {node["host"]: node["cpu_hosts"] > 0 for node in nodes} == {
            hosts["head"]: False,
            hosts["worker"]: True,
        }
        (raylet,) = (each for each in machines["worker"].processes() if each.name() == "raylet")
        assert raylet.rlimit(psutil.RLIMIT_MEMLOCK) == (12288, 12288)
        assert [
            each.path("/home/admin/.meshwright/token").exists() for each in (laptop, machines["head"])
        ] == [True, False]
