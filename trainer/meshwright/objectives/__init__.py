"""From a job to its `Task`: an objective's for a `model`, or the user's own for a `task`."""

from meshwright.objectives.next_token import NEXT_TOKEN
from meshwright.spec import JobSpec
from meshwright.task.definition import Task
from meshwright.task.entry import users_task

OBJECTIVES = {"next_token": NEXT_TOKEN}


def load_task(spec: JobSpec) -> Task:
    return users_task(spec, spec.task) if spec.task else OBJECTIVES[spec.objective.kind].task(spec)
