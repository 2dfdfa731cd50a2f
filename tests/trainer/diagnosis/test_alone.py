"""The check in processes of its own, with no service."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.end_to_end.processes import LOOPBACK_ONLY
from tests.service.command_line import meshwright, objects, one_line
from tests.service.fakes import write_files

pytestmark = pytest.mark.processes

COMMAND = [sys.executable, "-m", "meshwright.diagnosis", "--json"]


def diagnose(folder, files, *flags):
    """`files` are found before the installed modules."""
    path = os.pathsep.join(filter(None, [write_files(folder, files), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.run([*COMMAND, *flags], env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_it_checks_two_hosts_of_two_devices_with_none_of_the_services_packages(tmp_path):
    names = ("ray", "grpc", "typer", "fastapi", "meshwright_service", "meshwright_client")
    absent = {f"{name}.py": "raise ModuleNotFoundError(__name__)" for name in names}
    checks = objects(
        diagnose(tmp_path, absent, "--set=resources.hosts=2", "--set=resources.devices_per_host=2")
    )
    assert all(check["ok"] for check in checks)
    assert {check["name"]: len(check["rates"]) for check in checks if check["rates"]} == {
        "products": 4,
        "memory": 4,
        "links within hosts": 2,
        "all-reduce within hosts": 2,
        "links between hosts": 2,
        "all-reduce between hosts": 1,
    }


@pytest.mark.system
def test_under_slurm_it_checks_the_group_and_prints_once():
    slurm = "SLURM_JOB_ID=7 SLURM_STEP_NODELIST=localhost SLURM_NTASKS=2 SLURM_PROCID=$1 SLURM_LOCALID=$1"
    script = f"hostname localhost; task() {{ {slurm} {shlex.join(COMMAND)}; }}; task 1 & task 0 && wait $!"
    command = [*LOOPBACK_ONLY, "unshare", "--uts", "sh", "-c", script]
    checks = objects(subprocess.run(command, capture_output=True, text=True, timeout=600))
    assert [len(check["rates"]) for check in checks if check["name"] == "products"] == [2]


def test_a_broken_installation_is_a_failed_check(tmp_path):
    result = diagnose(tmp_path, {"jax.py": "raise RuntimeError('no match')"})
    check = json.loads(result.stdout)
    assert (result.returncode, check["name"], check["ok"]) == (1, "run", False)
    assert "RuntimeError: no match. Installed: Python" in check["detail"]


@pytest.mark.slow
def test_a_stage_that_never_ends_is_given_up_and_named(tmp_path):
    hang = """
        import sys, time
        if "meshwright.worker" in sys.orig_argv:
            from meshwright.diagnosis import measuring

            def verify(device):
                time.sleep(1000)

            measuring.STAGE_SECONDS, measuring.verify_usual_kernels = 10, verify
    """
    result = diagnose(tmp_path, {"sitecustomize.py": hang})
    assert result.returncode == 1
    assert (
        "It was checking the kernels, products and memory of device 0." in json.loads(result.stdout)["detail"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "training.steps=3"], "--set: training.steps has no effect"),
        (["--set", "environment.variables.NCCL_DEBUG=WARN"], "the check sets NCCL_DEBUG itself"),
        (["--cluster", "--set", "resources.hosts=2"], "the nodes decide resources.hosts"),
        (["--save", "mine"], "--save: only GPUs and TPUs"),
    ],
)
def test_bad_flags_are_refused_in_one_line(flags, message):
    assert message in one_line(meshwright("check", *flags), 2)
