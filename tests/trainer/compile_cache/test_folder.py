import os
import shutil
import subprocess
import sys

import pytest

from meshwright.compile_cache import folder as programs
from meshwright.compile_cache.folder import CompileCache
from meshwright.storage import locate
from meshwright.storage.caches import Use


def name_of(label):
    return f"{label}-{'0' * 64}-1a2b3c4d.program"


def store(folder, *labels):
    """100 bytes each, the first used longest ago."""
    for age, label in enumerate(labels):
        (folder / name_of(label)).write_bytes(bytes(100))
        os.utime(folder / name_of(label), (age, age))


def uses(folder):
    return {file.label: file.use for file in programs.survey(folder)}


def test_the_oldest_that_no_worker_holds_go_until_the_rest_fit(tmp_path):
    store(tmp_path, "held", "old", "newer", "newest")
    cache = CompileCache(tmp_path)
    cache.open_journal()
    cache.passed([name_of("held")])

    programs.trim(tmp_path, 300)
    assert uses(tmp_path) == {"held": Use.IN_USE, "newer": Use.UNUSED, "newest": Use.UNUSED}
    cache.close_journal()
    programs.trim(tmp_path, 199)
    assert uses(tmp_path) == {"held": Use.UNUSED}


def test_clearing_spares_other_files_and_one_that_is_being_written(tmp_path):
    store(tmp_path, "step")
    others = ["my.program", "my.journal", f"jit_f-{'0' * 64}-cache"]
    writing, abandoned = (f"{label}-{'0' * 64}.partial" for label in ("init", "step"))
    for name in (*others, abandoned):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    (tmp_path / writing).touch()
    (tmp_path / f"{'0' * 32}.journal").write_text("trying my.program\n")

    programs.clear(tmp_path)

    assert sorted(os.listdir(tmp_path)) == sorted([*others, writing])


@pytest.mark.processes
def test_what_a_worker_was_trying_is_dropped_only_once_it_has_died(tmp_path):
    store(tmp_path, "init", "step")
    program = (
        "import pathlib, sys; from meshwright.compile_cache.folder import CompileCache; "
        "cache = CompileCache(pathlib.Path(sys.argv[1])); cache.open_journal(); cache.trying(sys.argv[2:]); "
        "cache.passed(sys.argv[2:3]); print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, tmp_path, name_of("init"), name_of("step")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert programs.settle_journals(tmp_path) == []
        assert uses(tmp_path) == {"init": Use.IN_USE, "step": Use.IN_USE}
        process.kill()
    assert programs.settle_journals(tmp_path) == [name_of("step")]
    assert os.listdir(tmp_path) == [name_of("init")]


@pytest.mark.parametrize(("disk", "limit"), [(50e9, 5e9), (5e12, 10e9), (0, 10e9)])
def test_the_default_limit_shrinks_with_a_small_disk(tmp_path, monkeypatch, disk, limit):
    usage = shutil.disk_usage(tmp_path)._replace(total=disk)
    monkeypatch.setattr(shutil, "disk_usage", {tmp_path: usage}.get)
    assert programs.LIMIT.bytes_at(locate(tmp_path / "not" / "made")) == limit
