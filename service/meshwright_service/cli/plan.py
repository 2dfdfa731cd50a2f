"""`meshwright plan`: a job's layout, memory and step time, worked out on this machine."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from meshwright.events import Failed, FailureCode, Notice, Output, Planned
from meshwright.hardware.links import MeasuredLink
from meshwright.launch.planning import plan_locally
from meshwright.spec import InputError, JobSpec, load_job
from meshwright.spec.accelerators import platform_here
from meshwright_client import Client, Plan, ServiceError, plan_report
from meshwright_client.discovery import knows_a_service
from meshwright_service.cli.terminal import say, say_json, tell, tell_traceback

_SERVICE_SECONDS = 5.0


def plan(job: Path, overrides: dict[str, Any], compile: bool, json_output: bool) -> int:
    spec = load_job(job, overrides)
    if spec.environment.pip:
        tell("`meshwright plan` installs nothing, so environment.pip must be installed already.")
    if sys.stderr.isatty():
        tell("Planning, and then compiling, which can take minutes." if compile else "Planning.")
    with contextlib.closing(plan_locally(spec, compile, _measured_links(spec))) as events:
        for event in events:
            if isinstance(event, Notice | Output):
                tell(event.text)
    if isinstance(event, Failed):
        if event.code == FailureCode.BAD_INPUT:
            raise InputError(event.message)
        tell_traceback(event.traceback)
        tell(f"error: {event.message}")
        return 1
    assert isinstance(event, Planned)
    found = Plan.of(event.plan)
    if json_output:
        say_json(found.document())
    else:
        for line in plan_report(found):
            say(line)
    fits = found.fits if found.compiled_fits is None else found.compiled_fits
    return 0 if fits else 1


def _measured_links(spec: JobSpec) -> list[MeasuredLink]:
    """The links that the service has measured. A plan needs no service, so one that is away is no error."""
    if platform_here(spec.resources) == "cpu" or not knows_a_service():
        return []
    try:
        with Client() as client:
            return [MeasuredLink(**vars(link)) for link in client.cluster(timeout=_SERVICE_SECONDS).links]
    except (ServiceError, InputError) as error:
        tell(f"This plan is made without the links that the service has measured. {error}")
        return []
