"""`meshwright cache`, on caches that real commands have filled."""

import json

import pytest

from meshwright.data import open_splits
from meshwright.launch import Assignment
from meshwright.storage import StorageRoot
from meshwright.worker.data_lease import leasing_data
from tests.service.command_line import in_process, meshwright, objects, one_line
from tests.trainer.jobs import text_files, tiny_document, tiny_job

pytestmark = pytest.mark.processes


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def bytes_in(*folders):
    return sum(file.stat().st_size for folder in folders for file in folder.iterdir())


@pytest.mark.slow
def test_what_a_job_left_is_shown_and_cleared_one_cache_at_a_time(home, tmp_path):
    document = tiny_document({"data.cache": None, "training.steps": 1, "model.layers": 1})
    (tmp_path / "job.json").write_text(json.dumps(document))
    objects(meshwright("train", tmp_path / "job.json", "--json", MESHWRIGHT_COMPILE_CACHE_GB=0))
    sizes = [bytes_in(home / "cache/compiled"), bytes_in(*home.glob("cache/data/v2/[pr]*"))]

    compiled, data = objects(meshwright("cache", "--json", MESHWRIGHT_DATA_CACHE_GB=1.5))

    assert [(each["bytes"], each["in_use_bytes"]) for each in (compiled, data)] == [(x, 0) for x in sizes]
    assert {"init", "step"} < {entry["name"] for entry in compiled["entries"]}
    assert (data["limit_bytes"], data["entries"][0]["name"]) == (1_500_000_000, str(text_files()))
    (cleared,) = objects(meshwright("cache", "--clear", "--only=compiled", "--json"))
    assert (cleared["removed_bytes"], cleared["bytes"]) == (sizes[0], 0)
    assert [each["removed_bytes"] for each in objects(meshwright("cache", "--clear", "--json"))] == [
        0,
        sizes[1],
    ]


def test_the_storage_of_the_homes_service_is_found_and_a_waiting_jobs_data_needs_force(tmp_path):
    root = StorageRoot(tmp_path / "shared")
    root.remember()
    spec = root.with_default_paths(tiny_job({"data.cache": None}), "j1")
    with leasing_data(spec, Assignment("prepare", {}, job="j1")):
        open_splits(spec)
    size = bytes_in(*tmp_path.glob("shared/cache/data/v2/[pr]*"))

    result = in_process("cache", "--clear", MESHWRIGHT_ADDRESS="head.example:7450")

    assert f"Removed 0 B from {root.data_cache}." in result.stdout
    assert result.stdout.splitlines()[-1].split()[:3] == [f"{size / 1000:.1f}", "kB", "reserved"]
    assert "--force removes that too" in result.stderr
    assert "the service at head.example:7450, give its --storage" in result.stderr
    (cleared,) = objects(in_process("cache", "--data-cache", root.data_cache, "--clear", "--force", "--json"))
    assert (cleared["removed_bytes"], cleared["entries"]) == (size, [])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--only=plans", "--only: expected compiled or data"),
        ("--force", "no effect without --clear"),
        ("--storage=/no/such/folder", "is not a folder on this machine"),
    ],
)
def test_a_bad_flag_is_named(flag, message):
    assert message in one_line(in_process("cache", flag), 2)
