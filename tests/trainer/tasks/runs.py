import numpy as np

from meshwright.events import Step
from meshwright.spec import apply_overrides, parse_job, resolve, resolve_resources


def task_document(entry, directory, overrides=None):
    document = {
        "task": {"entry": entry if ":" in entry else f"tests.trainer.tasks.models:{entry}"},
        "training": {"steps": 12, "batch_size": 8, "log_every_steps": 1},
        "optimizer": {"learning_rate": 0.01, "schedule": "constant"},
        "resources": {"accelerator": "cpu"},
        "checkpoint": {"directory": str(directory)},
    }
    return apply_overrides(document, overrides or {})


def task_job(entry, directory, overrides=None, **mesh):
    document = task_document(entry, directory, {"parallelism.mesh": mesh, **(overrides or {})})
    return resolve(resolve_resources(parse_job(document)))


def rows_of(events):
    return [event for event in events if isinstance(event, Step)]


def curves(events):
    """Each step's number, loss and gradient norm."""
    return np.array([(row.step, row.loss, row.gradient_norm) for row in rows_of(events)])
