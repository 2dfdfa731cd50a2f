"""Real workers and commands whose libraries do not import."""

import importlib.metadata
import os
import platform
import queue

import pytest

from meshwright.events import Exited, Failed, Output
from meshwright.launch import Assignment, Group, WorkerProcess
from meshwright.launch.child import process_state
from meshwright.spec import parse_job, resolve_resources
from tests.service.command_line import meshwright, one_line
from tests.service.fakes import SCRIPT, document, write_files
from tests.trainer.workers import Worker, standbys_in

pytestmark = pytest.mark.processes

MISMATCH = "raise AttributeError('module jax.core has no attribute Effect')"


def environment_with(folder, files):
    """Its libraries are found before the installed ones."""
    path = os.pathsep.join(filter(None, [write_files(folder, files), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path}


def assignment(action, code=None, **sections):
    spec = resolve_resources(parse_job(document(resources={"accelerator": "cpu"}, **sections)))
    return Assignment(action, spec.document(), Group(0, 1, ""), code=code)


def run(assignment, environment=None):
    """The worker's only failure, and what it printed."""
    inbox, events = queue.Queue(), []
    WorkerProcess(assignment, inbox.put, environment)
    while not isinstance(event := inbox.get(timeout=200), Exited):
        events.append(event)
    (failure,) = (event for event in events if isinstance(event, Failed))
    return failure, "\n".join(event.text for event in events if isinstance(event, Output))


def assert_names_the_error_and_versions(message):
    packages = {
        "JAX": "jax",
        "jaxlib": "jaxlib",
        "Flax": "flax",
        "Optax": "optax",
        "Orbax": "orbax-checkpoint",
    }
    for name, package in packages.items():
        assert f"{name} {importlib.metadata.version(package)}" in message
    assert f"Python {platform.python_version()}" in message
    assert "AttributeError: module jax.core has no attribute Effect" in message
    assert "Install Meshwright again" in message


@pytest.mark.parametrize(
    ("action", "library", "sections"),
    [
        ("train", "jax", {"script": SCRIPT}),
        ("prepare", "jax", {"script": SCRIPT}),
        ("plan", "jax", {}),
        ("prepare", "numpy", {}),
        pytest.param("train", "flax", {}, marks=pytest.mark.slow),
    ],
)
def test_a_worker_blames_the_installation_even_if_it_lies_in_the_code(tmp_path, action, library, sections):
    environment = environment_with(tmp_path / ".venv", {f"{library}/__init__.py": MISMATCH})
    failure, printed = run(assignment(action, str(tmp_path), **sections), environment)
    assert failure.code == "broken_installation"
    assert_names_the_error_and_versions(failure.message)
    assert f"{library}/__init__.py" in printed


@pytest.mark.parametrize("source", [MISMATCH, ""], ids=["raises", "is empty"])
def test_code_that_hides_a_library_is_the_users_error(tmp_path, source):
    failure, _ = run(assignment("train", write_files(tmp_path, {"jax.py": source}), script=SCRIPT))
    assert failure.code == "user_error"
    assert "The job's code has its own jax" in failure.message


def test_a_harmless_copy_of_a_library_in_the_code_does_not_take_the_blame(tmp_path):
    environment = environment_with(tmp_path / "site", {"jax/__init__.py": f"import colorsys\n{MISMATCH}"})
    code = write_files(tmp_path / "code", {"colorsys.py": "print('the copy of the job')"})
    failure, printed = run(assignment("train", code, script=SCRIPT), environment)
    assert (failure.code, "the copy of the job" in printed) == ("broken_installation", True)


@pytest.mark.slow
def test_a_failed_import_in_the_users_code_is_the_users_error(tmp_path):
    code = write_files(tmp_path, {"mine.py": "from flax import no_such_name"})
    failure, _ = run(assignment("prepare", code, script=SCRIPT))
    assert failure.code == "user_error"
    assert "no_such_name" in failure.message
    assert "(mine.py, line 1)" in failure.message


def test_a_standby_that_cannot_import_is_started_once_and_each_worker_says_why(tmp_path):
    environment = environment_with(tmp_path / "site", {"jax/__init__.py": MISMATCH})
    standby_ids = set()
    with standbys_in(tmp_path) as (standbys, _):
        for _ in range(2):
            failure = Worker(standbys, assignment("plan"), environment).until(Failed)[-1]
            assert failure.code == "broken_installation"
            standby_ids |= {int(lock.read_text()) for lock in tmp_path.glob("standby-*") if not lock.suffix}
        (standby,) = standby_ids
        assert process_state(standby) != "Z"


@pytest.mark.parametrize(
    "words", [("export", "a", "b"), ("sample", "a", "--prompt", "b"), ("eval", "a", "--data", "b")]
)
def test_commands_that_open_a_model_say_it_in_one_line(tmp_path, words):
    path = environment_with(tmp_path, {"jax/__init__.py": MISMATCH})["PYTHONPATH"]
    assert_names_the_error_and_versions(one_line(meshwright(*words, PYTHONPATH=path), 1))
