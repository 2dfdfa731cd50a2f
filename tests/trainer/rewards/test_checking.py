"""What a real worker reports of reward functions, before the job takes a chip."""

import os
import queue

import pytest

from meshwright.events import Exited, Failed
from meshwright.launch import Assignment, WorkerProcess
from meshwright.spec import parse_job, resolve_resources
from tests.trainer.jobs import RARELY, tiny_document

pytestmark = pytest.mark.processes


def failure_of(action, folder, source):
    (folder / "judge.py").write_text(source)
    changes = {"objective": {"kind": "grpo", "rewards": "judge:score"}, "code": str(folder)}
    spec = resolve_resources(parse_job(tiny_document(changes))).document()
    inbox, events = queue.Queue(), []
    environment = os.environ | {"JUDGE_KEY": "a-long-secret"}
    WorkerProcess(Assignment(action, spec, code=str(folder)), inbox.put, environment, ["JUDGE_KEY"])
    while not isinstance(event := inbox.get(timeout=200), Exited):
        events.append(event)
    (failure,) = (event for event in events if isinstance(event, Failed))
    return failure


@pytest.mark.parametrize("action", ["prepare", pytest.param("plan", marks=RARELY)])
def test_an_error_in_the_module_is_the_users_and_has_no_secret(action, tmp_path):
    failure = failure_of(action, tmp_path, "import os\nraise KeyError(os.environ['JUDGE_KEY'])")
    assert (failure.code, failure.message) == (
        "user_error",
        "objective.rewards: judge:score raised an error as it was imported. "
        "KeyError: '[JUDGE_KEY]' (judge.py, line 2).",
    )
    assert failure.traceback.startswith(f'Traceback (most recent call last):\n  File "{tmp_path}/judge.py"')
    assert failure.traceback.endswith("KeyError: '[JUDGE_KEY]'\n")


@pytest.mark.slow
def test_planning_refuses_a_function_that_was_written_for_trl(tmp_path):
    failure = failure_of("plan", tmp_path, "def score(completions, **kwargs): ...")
    assert failure.code == "bad_input"
    assert "Write it as `def score(prompt, answer, fields)`" in failure.message
