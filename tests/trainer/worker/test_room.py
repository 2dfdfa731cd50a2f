"""What a job is told of its hosts' memory and disks before step 1."""

import os
import shutil
import types

import pytest

from meshwright.events import FailureCode
from meshwright.hardware.memory import HostMemory, host_memory
from meshwright.storage import CheckpointDirectory, StorageError, start_in
from meshwright.worker import host_capacity
from meshwright.worker.failures import WorkerFailure
from meshwright.worker.host_capacity import PINNED_LIMIT, Host, allow_pinned_memory, check_room, judge_memory
from tests.trainer.jobs import attempt, program_for, tiny_job

GIB = 2**30


@pytest.fixture(scope="module")
def program():
    return program_for(tiny_job({"checkpoint.keep": 2, "checkpoint.keep_every_steps": 5}, fsdp=2))


@pytest.fixture(scope="module")
def size(program):
    return sum(array.nbytes for array in program.init().values())


def told(program, folder, force=False):
    events, directory = [], CheckpointDirectory(folder)
    check_room(program, directory, start_in(directory, None), force, events.append)
    return [event.text for event in events]


def free_disk(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=GIB, free=free))


def test_a_disk_with_no_room_for_one_checkpoint_is_refused_and_a_tight_one_gets_a_notice(
    program, size, tmp_path, monkeypatch
):
    # Of 20 steps, 4 are kept for good. Beside them are the newest 2, and one that is being written.
    free_disk(monkeypatch, 7 * size)
    assert told(program, tmp_path) == []

    free_disk(monkeypatch, 7 * size - 1)
    (notice,) = told(program, tmp_path)
    assert "for 7 more checkpoints" in notice

    free_disk(monkeypatch, size - 1)
    with pytest.raises(StorageError, match=r"checkpoint\.directory: .* free, and a checkpoint takes"):
        told(program, tmp_path)
    assert len(told(program, tmp_path, force=True)) == 1


def test_frozen_weights_need_room_once_and_the_best_checkpoints_each(tmp_path, monkeypatch):
    best = {"checkpoint.keep_best": 2, "data.eval_fraction": 0.2, "training.eval_every_steps": 5}
    program = program_for(tiny_job({"model.lora": {"rank": 2, "targets": ["up"]}, **best}))
    # The step, and two layers' factors with Adam's moments. Three checkpoints are kept, and one is written.
    each = 4 + 3 * 4 * 2 * 2 * (32 + 48)
    needed = (3 + 2 + 1) * each + 4 * (2 * 257 * 32 + 32 + 2 * (2 * 32 + 3 * 32 * 32 + 3 * 32 * 48))

    free_disk(monkeypatch, needed)
    assert told(program, tmp_path) == []
    free_disk(monkeypatch, needed - 1)
    assert "6 more checkpoints at once with the frozen weights" in told(program, tmp_path)[0]


def test_a_run_that_has_saved_goes_on_through_a_full_disk(program, tmp_path, monkeypatch):
    attempt(tiny_job({"checkpoint.directory": str(tmp_path), "training.steps": 2}, fsdp=2))
    free_disk(monkeypatch, 0)

    assert "may need" in told(program, tmp_path)[0]


def test_a_first_save_that_was_cut_short_counts_as_room(program, size, tmp_path, monkeypatch):
    directory = CheckpointDirectory(tmp_path)
    free_disk(monkeypatch, 0)
    with pytest.raises(StorageError):
        told(program, tmp_path)

    (draft := directory.claim().checkpoint(3).path).mkdir()
    (draft / "steps.jsonl").write_bytes(bytes(size))
    directory.claim().start_from(None)

    assert "may need" in told(program, tmp_path)[0]


def test_a_host_that_cannot_hold_its_copy_fails_on_a_gpu_and_is_warned_on_a_cpu(
    program, size, tmp_path, monkeypatch
):
    on_gpu = types.SimpleNamespace(
        spec=program.spec.replace("resources", accelerator="h100"), states=program.states
    )
    monkeypatch.delenv(PINNED_LIMIT, raising=False)
    monkeypatch.setattr(host_capacity, "host_memory", lambda: HostMemory(size, size))
    assert told(on_gpu, tmp_path) == []
    assert "for its copy of the state" in told(program, tmp_path)[0]

    monkeypatch.setattr(host_capacity, "host_memory", lambda: HostMemory(size - 1, size - 1))
    with pytest.raises(WorkerFailure, match="Give the hosts more memory") as refusal:
        told(on_gpu, tmp_path)
    assert refusal.value.code == FailureCode.DOES_NOT_FIT
    assert len(told(on_gpu, tmp_path, force=True)) == 1


@pytest.mark.parametrize(
    ("hosts", "refusal", "notice"),
    [
        ([("a", 90, 100, 95, None), ("b", 90, 100, 95, None)], None, None),
        ([("a", 90, 100, 95, None), ("a", 90, 100, 95, None)], "Host a needs 180.00 GiB", None),
        ([("a", 90, 100, 95, None), ("b", 90, 100, 10, None)], None, "only 10.00 GiB is free now"),
        ([("a", 90, 200, 200, 64)], f"may pin 64.00 GiB ({PINNED_LIMIT})", None),
    ],
)
def test_only_memory_that_a_machine_can_never_have_refuses_a_job(hosts, refusal, notice):
    hosts = [Host(name, *(x and x * GIB for x in figures)) for name, *figures in hosts]

    refused, notices = judge_memory(tiny_job(), hosts)

    assert refusal in refused if refusal else refused is None
    assert [notice in text for text in notices] == ([True] if notice else [])


def test_machines_that_have_the_same_name_are_not_taken_for_one():
    hosts = [Host("ubuntu", 90 * GIB, 100 * GIB, 95 * GIB, None, boot) for boot in ("4c1e", "b07a")]

    assert judge_memory(tiny_job(), hosts) == (None, [])


def test_pinned_memory_follows_the_containers_limit_unless_the_user_sets_it(tmp_path, monkeypatch):
    files = {
        "proc/meminfo": f"MemTotal: {2000 * 2**20} kB\nMemAvailable: {1900 * 2**20} kB",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": str(1000 * GIB),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_capacity, "host_memory", lambda: host_memory(tmp_path))
    monkeypatch.setenv(PINNED_LIMIT, "12")
    allow_pinned_memory()
    assert os.environ.pop(PINNED_LIMIT) == "12"

    allow_pinned_memory()

    assert os.environ.pop(PINNED_LIMIT) == "800"
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(str(16 * GIB))
    allow_pinned_memory()
    assert os.environ[PINNED_LIMIT] == "64"
