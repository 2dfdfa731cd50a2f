"""Which Python, which environment and which compilers the Makefile picks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASE = "{}.{}".format(*sys.version_info)


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def python_of_release(path, release):
    """Answers what tools/find-python asks."""
    return program(path, f'test "$3" = {release} && echo "$0"')


@pytest.fixture
def make(tmp_path):
    """A dry run in a fresh clone, on a machine with only the Pythons in `bin` and `pyenv`."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    variables = {"PATH": str(tmp_path / "bin"), "PYENV_ROOT": str(tmp_path / "pyenv")}
    command = [shutil.which("make"), "--dry-run"]
    return lambda *words: subprocess.check_output([*command, *words], cwd=tmp_path, env=variables, text=True)


def test_the_newest_supported_python_is_found_behind_a_shim_that_fails(tmp_path, make):
    python_of_release(tmp_path / "bin/python3", "3.11")
    python_of_release(tmp_path / "bin/python3.12", "3.12")
    python_of_release(tmp_path / "bin/python3.14", "3.14")
    program(tmp_path / "bin/python3.13", "exit 127")
    assert f"{tmp_path}/bin/python3.12 -m venv .venv\n" in make("demo")

    newest = python_of_release(tmp_path / "pyenv/versions/3.13.0/bin/python", "3.13")
    assert f"{newest} -m venv .venv\n" in make("demo")
    assert f"{newest} -m venv .venv\n" in make("test")


def test_a_python_that_is_named_gets_an_environment_of_its_own(tmp_path, make):
    python_of_release(tmp_path / "bin/python3.13", "3.13")
    assert f"{sys.executable} -m venv .venv-{RELEASE}\n" in make("test", f"PYTHON={sys.executable}")


@pytest.mark.parametrize("target", ["test", "test-all"])
def test_the_tests_install_no_accelerator_package(target, make):
    installs = [line.split()[-1] for line in make(target).splitlines() if "pip install" in line]
    assert installs == ['"."', '".[dev]"']


def test_a_compiler_is_installed_apart_from_the_other_tests(make):
    installs = [line for line in make("test-compiler", "EXTRA=cuda").splitlines() if "pip install" in line]
    assert {line.split()[0] for line in installs} == {".venv-cuda/bin/python"}
    assert installs[0].endswith('".[cuda]"')


@pytest.mark.parametrize(
    ("served", "extras", "status", "said"),
    [
        ("jax|jax-cuda13-plugin|libtpu", ["cuda", "tpu"], 0, ""),
        (
            "jax|jax-cuda13-plugin",
            ["cuda"],
            0,
            "no libtpu for this machine, so nothing is compiled for a TPU",
        ),
        ("jax|libtpu", ["tpu"], 0, "nothing is compiled for a GPU"),
        ("nothing", [], 1, "does not answer"),
    ],
)
def test_a_compiler_is_left_out_only_if_a_working_index_lacks_it(served, extras, status, said, tmp_path):
    python = program(tmp_path / "python", f'test "$1" = -c || case "$5" in {served}) ;; *) exit 1;; esac')
    done = subprocess.run([ROOT / "tools/find-compilers", python], capture_output=True, text=True)

    assert (done.stdout.split(), done.returncode) == (extras, status)
    assert said in done.stderr
    assert bool(said) == bool(done.stderr)


def test_a_real_python_is_found_only_under_its_own_release(tmp_path):
    variables = {"PATH": os.path.dirname(sys.executable), "PYENV_ROOT": str(tmp_path)}

    def find(release):
        return subprocess.run([ROOT / "tools/find-python", release], env=variables, capture_output=True)

    assert os.path.samefile(find(RELEASE).stdout.strip(), sys.executable)
    assert find("3.2").returncode == 1
