import io
import os
import zipfile

import pytest

from meshwright.spec import InputError, parse_job
from meshwright_client import packing
from meshwright_client.packing import choose_files, pack_code
from tests.service.fakes import SCRIPT, document, write_files


def spec_of(folder, **sections):
    return parse_job(document(task=SCRIPT, code=str(folder), **sections))


def test_what_git_ignores_and_what_tools_leave_behind_is_not_sent(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_HOME", str(tmp_path / "state"))
    rules = {".gitignore": "*.log\n/data/\ndist/\n", "pkg/.gitignore": "!keep.log\nlocal.py\n"}
    sent = ["dist/a-1-py3-none-any.whl", "local.py", "pkg/data/table.txt", "pkg/keep.log"]
    skipped = [".git/config", ".env", "pkg/__pycache__/a.pyc", "any/pyvenv.cfg", "any/lib/a.py", "a.log"]
    skipped += [
        "pkg/local.py",
        "pkg/b.log",
        "data/big",
        "dist/other.whl",
        "state/token",
        "saved/manifest.json",
    ]
    skipped += [".env.local", "pkg/.env.production", "prod.env", ".envrc", ".netrc", ".aws/credentials"]
    write_files(tmp_path, {**rules, **dict.fromkeys(sent + skipped, "")})
    sections = {
        "environment": {"pip": str(tmp_path / sent[0])},
        "checkpoint": {"directory": str(tmp_path / "saved")},
    }
    assert choose_files(spec_of(tmp_path, **sections)) == sorted([*rules, *sent])


def test_links_are_followed_but_loops_broken_links_and_pipes_are_not(tmp_path):
    write_files(tmp_path, {"code/a.py": "a", "shared/b.py": "b"})
    for name, target in {"lib": "../shared", "loop": ".", "broken": "nowhere"}.items():
        (tmp_path / "code" / name).symlink_to(target)
    os.mkfifo(tmp_path / "code" / "pipe")
    archive = zipfile.ZipFile(io.BytesIO(pack_code(spec_of(tmp_path / "code"))))
    assert {name: archive.read(name) for name in archive.namelist()} == {"a.py": b"a", "lib/b.py": b"b"}


def test_touching_a_file_does_not_change_the_archive(tmp_path):
    spec = spec_of(write_files(tmp_path, {"a.py": "a"}))
    before = pack_code(spec)
    os.utime(tmp_path / "a.py", (0, 0))
    assert pack_code(spec) == before


def test_too_large_a_folder_is_refused_with_its_largest_entries(tmp_path, monkeypatch):
    write_files(tmp_path, dict.fromkeys(["a.py", "runs/1", "runs/2", "weights.npz"], ""))
    for name, mebibytes in {"runs/1": 20, "runs/2": 20, "weights.npz": 30}.items():
        os.truncate(tmp_path / name, mebibytes * 2**20)
    with pytest.raises(
        InputError, match=r"70.0 MiB, and the limit is 50.*runs/ \(40.0 MiB\), weights.npz \(30"
    ):
        pack_code(spec_of(tmp_path))
    monkeypatch.setattr(packing, "MOST_CODE_FILES", 3)
    with pytest.raises(InputError, match=r"over 3 files. Most are in runs/ \(2\)"):
        pack_code(spec_of(tmp_path))
