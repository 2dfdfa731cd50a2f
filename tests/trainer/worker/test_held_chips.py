"""Chips that another process holds. A script plays nvidia-smi, and a folder plays /proc and /dev."""

import os

import pytest

from meshwright.events import FailureCode
from meshwright.launch import Assignment
from meshwright.worker import train as training
from meshwright.worker.failures import WorkerFailure
from meshwright.worker.held_chips import held_tpus, wait_for_chips
from meshwright.worker.host_capacity import PINNED_LIMIT
from tests.trainer.jobs import tiny_job


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Takes the MiB in use on the second GPU, at each look in turn. Gives the file that lists the looks."""

    def set_up(*used):
        (tmp_path / "used").write_text("\n".join(map(str, used)))
        (tmp_path / "nvidia-smi").write_text(
            f'#!/bin/sh\ncd "{tmp_path}"\necho "$@" >>looks\necho "2, 1, 81559"\n'
            'echo "3, $(head -n "$(wc -l <looks)" used | tail -n 1), 81559"\n'
        )
        (tmp_path / "nvidia-smi").chmod(0o755)
        return tmp_path / "looks"

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv(PINNED_LIMIT, "")
    monkeypatch.delenv(PINNED_LIMIT)
    return set_up


def test_a_gpu_is_waited_for_until_the_killed_worker_lets_go(gpu, capsys):
    looks = gpu(74000, 74000, 1)

    assert wait_for_chips("gpu") is None

    assert "holds 72.3 GiB of GPU 3's memory. Waiting" in capsys.readouterr().err
    assert all(look.endswith("--id=2,3") for look in looks.read_text().splitlines())


def test_a_desktops_share_is_not_waited_for_and_a_lasting_hold_is_named(gpu, capsys):
    gpu(20000)
    assert wait_for_chips("gpu") == "Another process holds 19.5 GiB of GPU 3's memory"
    assert capsys.readouterr().err == ""

    gpu(74000)
    assert wait_for_chips("gpu", seconds=0.1) == "Another process holds 72.3 GiB of GPU 3's memory"


@pytest.mark.parametrize(
    ("used", "code"), [(1, FailureCode.OUT_OF_MEMORY), (30000, FailureCode.WORKER_ERROR)]
)
def test_running_out_of_memory_is_retried_if_another_process_had_the_gpu(
    gpu, monkeypatch, tmp_path, used, code
):
    def exhausted(*_):
        assert int(os.environ[PINNED_LIMIT]) > 0
        raise ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes.")

    gpu(used)
    spec = tiny_job({"checkpoint.directory": str(tmp_path)}).replace("resources", accelerator="h100")
    monkeypatch.setattr(training, "open_devices", exhausted)

    with pytest.raises(WorkerFailure) as failure:
        training.train(spec, Assignment("train", {}), None)

    assert failure.value.code == code


@pytest.mark.parametrize(
    ("held", "visible", "is_held"),
    [([], "", False), ([0], "", True), ([0, 1], "2,3", False), ([0, 1, 2], "2,3", True)],
)
def test_tpus_are_held_while_too_few_of_their_files_are_closed(tmp_path, monkeypatch, held, visible, is_held):
    for folder in ("dev/vfio", "proc/41/fd"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("0", "1", "2", "3", "vfio"):
        (tmp_path / "dev/vfio" / name).touch()
    for number, name in enumerate(["vfio", *held]):
        (tmp_path / f"proc/41/fd/{number}").symlink_to(f"/dev/vfio/{name}")
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", visible)

    assert held_tpus(tmp_path) == ("Process 41 holds this host's TPUs" if is_held else None)
