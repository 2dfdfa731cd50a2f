"""From a job to its `Task`: an objective's for a `model`, or the user's own for a `task`."""

from meshwright.objectives.distill import Distill
from meshwright.objectives.dpo import Dpo
from meshwright.objectives.grpo import Grpo
from meshwright.objectives.model_task import model_task
from meshwright.objectives.next_token import NextToken
from meshwright.objectives.objective import Objective
from meshwright.spec import JobSpec
from meshwright.spec.objective import ObjectiveSpec, load_objective
from meshwright.task.definition import Task
from meshwright.task.entry import users_task

OBJECTIVES: dict[str, type[Objective]] = {
    "next_token": NextToken,
    "distill": Distill,
    "dpo": Dpo,
    "grpo": Grpo,
}


def objective_of(section: ObjectiveSpec) -> Objective:
    if isinstance(loaded := load_objective(section), Objective):
        return loaded
    return OBJECTIVES[section.kind].model_construct(section.model_fields_set, **dict(section))


def load_task(spec: JobSpec) -> Task:
    return users_task(spec, spec.task) if spec.task else model_task(spec, objective_of(spec.objective))
