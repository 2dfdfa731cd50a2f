"""Asks one worker on this machine for a job's plan, with no service and no Ray."""

import os
import queue
from collections.abc import Generator, Sequence

from meshwright.events import Event, Exited, Failed, FailureCode, Planned, Progress
from meshwright.hardware import CHIPS, Chip, local_chips
from meshwright.hardware.links import MeasuredLink
from meshwright.hardware.torus import squarest
from meshwright.launch.assignment import Assignment
from meshwright.launch.process import WorkerProcess, describe_exit
from meshwright.spec import InputError, JobSpec, Offer, resolve_resources
from meshwright.spec.accelerators import platform_here


def plan_locally(
    spec: JobSpec, compile: bool, links: Sequence[MeasuredLink] = ()
) -> Generator[Event, None, None]:
    """Yields what the worker says and prints. The last event is one `Planned` or one `Failed`."""
    check_plannable(spec)
    if spec.code and not os.path.isdir(spec.code):
        raise InputError(f"code: {spec.code} is not a folder.")
    spec = resolve_resources(spec, _offer(spec))
    inbox = queue.Queue[Event]()
    worker = WorkerProcess(
        Assignment("plan", spec.document(), code=spec.code, compile=compile, links=tuple(links)),
        inbox.put,
        {**os.environ, **spec.environment.variables},
        spec.environment.secrets,
    )
    outcome: Planned | Failed | None = None
    try:
        while not isinstance(event := inbox.get(), Exited):
            if isinstance(event, Planned | Failed):
                outcome = event
            elif not isinstance(event, Progress):
                yield event
    finally:
        worker.kill()
    yield outcome or Failed(FailureCode.WORKER_ERROR, f"The planner {describe_exit(event.status)}.")


def check_plannable(spec: JobSpec) -> None:
    if spec.script:
        raise InputError(
            "script: only a model or a task has a step to plan. In a script, use mw.parallelize."
        )


def usual_offer(chip: Chip) -> Offer:
    """What to plan for where a job names a chip that is not at hand: on GPUs, full hosts."""
    return Offer(chip.name, devices_per_host=chip.most_chips_on_one_host if chip.platform == "gpu" else 1)


def _offer(spec: JobSpec) -> Offer:
    """This machine's chips, unless the job names others."""
    asked = spec.resources.chip if spec.resources.accelerator else None
    platform_here(spec.resources)  # Raises for an unknown accelerator.
    if asked is CHIPS["cpu"]:
        return Offer()
    here, count = local_chips()
    if asked and asked.offered_as != here.offered_as and (asked.offered_as, here.platform) != ("gpu", "gpu"):
        return usual_offer(asked)
    topology = "x".join(map(str, squarest(count, here.topology_rank))) if here.platform == "tpu" else None
    return Offer(here.name, devices_per_host=count, topology=topology)
