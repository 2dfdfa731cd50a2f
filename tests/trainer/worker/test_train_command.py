"""`meshwright train`, with real processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from meshwright.launch import free_port
from meshwright.storage import CheckpointDirectory
from tests.trainer.jobs import attempt, losses_of, tiny_document, tiny_job

pytestmark = pytest.mark.processes

TWO_HOSTS = ("resources.hosts=2", "resources.devices_per_host=2")


@pytest.fixture
def train(tmp_path):
    job = tmp_path / "job.json"
    job.write_text(json.dumps(tiny_document({"checkpoint.directory": "run"})))
    started = []

    def train(*settings, **variables):
        command = [Path(sys.executable).with_name("meshwright"), "train", job, "--json"]
        started.append(
            subprocess.Popen(
                command + [part for setting in settings for part in ("--set", setting)],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | variables,
                start_new_session=True,
            )
        )
        return started[-1]

    yield train
    for process in started:
        process.kill()
        process.wait()


def finish(process, status=0):
    """The losses that are still to be read, and standard error."""
    rows, errors = [json.loads(line) for line in process.stdout], process.stderr.read()
    assert process.wait() == status, errors
    assert "Traceback" not in errors
    return {row["step"]: row["loss"] for row in rows}, errors


def workers_once_training(process):
    assert json.loads(process.stdout.readline())["step"] == 1
    return psutil.Process(process.pid).children(recursive=True)


@pytest.mark.slow
def test_ctrl_c_saves_on_two_hosts_and_one_host_goes_on_with_the_same_losses(train, tmp_path):
    process = train(*TWO_HOSTS, "training.steps=100000")
    workers = workers_once_training(process)

    os.killpg(process.pid, signal.SIGINT)

    before, _ = finish(process)
    saved = CheckpointDirectory(tmp_path / "run").starting_point()
    assert saved.step == max(before)
    assert len(workers) == 2
    assert not any(worker.is_running() for worker in workers)
    saved.verify()

    steps = saved.step + 20
    after, errors = finish(train(f"training.steps={steps}"))
    expected = losses_of(
        attempt(tiny_job({"training.steps": steps, "checkpoint.directory": str(tmp_path / "w")}))
    )
    assert f"Going on from step {saved.step}" in errors
    assert {1: expected[1], **before, **after} == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_processes_join_through_slurms_variables(train, one_device):
    port = free_port("127.0.0.1")
    slurm = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    tasks = [
        train("resources.devices_per_host=2", **slurm, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"
    ]

    (lead, errors), (other, _) = map(finish, tasks)

    assert "on 2 x 2 cpu devices" in errors
    assert list(lead.values()) == pytest.approx(one_device.losses, abs=1e-4)
    assert other == {}


def test_workers_end_when_the_command_is_killed(train):
    process = train("training.steps=100000000")
    workers = workers_once_training(process)

    process.kill()

    _, alive = psutil.wait_procs(workers, timeout=30)
    assert workers
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_a_worker_that_dies_fails_the_command(train):
    process = train("training.steps=100000000")

    workers_once_training(process)[0].kill()

    assert finish(process, status=1)[1].splitlines()[-1].endswith("Worker 0 was killed by SIGKILL.")


def test_chips_that_are_not_there_fail_in_one_line(train):
    _, errors = finish(train("resources.accelerator=h100"), status=1)

    assert "this machine offers no h100" in errors
    assert len(errors.splitlines()) == 1
