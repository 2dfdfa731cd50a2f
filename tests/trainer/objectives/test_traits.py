"""Training knows a model only as a task with traits, and a user's task has the default ones."""

import ast
import dataclasses
from pathlib import Path
from types import SimpleNamespace

import pytest

from meshwright import training
from meshwright.task.definition import Task, as_task
from meshwright.task.traits import Traits

_SECTIONS = {"model", "known_model", "task", "objective", "kind", "runs_user_code"}
_NOT_JOBS = {"self.task", "self.model", "self.states.task", "self.states.model", "states.model", "loss.model"}
_NOT_JOBS |= {"program.task", "self._program.task", "loss.states.task"}


def questions_about_the_job(source):
    """Any of the sections' names counts, whatever the job's variable is called, unless it is listed above."""
    nodes = ast.walk(ast.parse(source))
    found = {ast.unparse(x) for x in nodes if isinstance(x, ast.Attribute) and x.attr in _SECTIONS}
    return found - _NOT_JOBS


def test_training_never_asks_a_job_whether_it_has_a_model_or_a_task():
    files = list(Path(training.__file__).parent.rglob("*.py"))
    found = {file.name: asked for file in files if (asked := questions_about_the_job(file.read_text()))}

    assert "plan.py" in {file.name for file in files}
    assert found == {}
    assert questions_about_the_job("x = self.task if self.spec.model else 0") == {"self.spec.model"}


def test_a_users_task_cannot_declare_traits():
    mine = SimpleNamespace(init=print, loss=print, traits=Traits(places_arrays=True))

    assert as_task(mine).traits == Traits()
    assert "traits" not in {field.name for field in dataclasses.fields(Task)}
    with pytest.raises(TypeError, match="traits"):
        Task(init=print, loss=print, traits=Traits())
