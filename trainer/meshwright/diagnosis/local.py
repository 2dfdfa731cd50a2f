"""Checks this machine, or the group that Slurm, MPI or a TPU VM provides, with no service."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from meshwright.diagnosis.chips_file import check_can_save
from meshwright.diagnosis.figures import Figures
from meshwright.diagnosis.job import Outcome, check_job, describe_failure
from meshwright.events import Failed, FailureCode, Output, Prepared, Result
from meshwright.hardware import local_chips
from meshwright.launch.local import LocalRun
from meshwright.spec import InputError, JobSpec, parse_job
from meshwright.spec.accelerators import platform_here


def check_here(overrides: Mapping[str, Any], save: str | None, tell: Callable[[str], None]) -> Outcome | None:
    """Runs the check. In a group, only the lead's process gets the figures, and the others return None."""
    spec = parse_job(check_job(overrides))
    if spec.environment.pip:
        raise InputError("environment.pip: a check of this machine installs nothing. Leave it out.")
    if save is not None:
        platform_here(spec.resources)  # Raises for an unknown accelerator, which would pass for a CPU.
        check_can_save(save, spec.resources.chip if spec.resources.accelerator else local_chips()[0])
    printed, chip, outcome = [], None, None
    # Nothing is kept from a check, not even its compiled programs.
    with tempfile.TemporaryDirectory() as cache, contextlib.closing(LocalRun(spec, cache).events()) as events:
        for event in events:
            match event:
                case Output(text):
                    printed.append(text)
                    tell(text)
                case Prepared(document):
                    chip = JobSpec.model_validate(document).resources.chip
                case Result(value):
                    outcome = Outcome(Figures.of(value), chip=chip)
                case Failed(FailureCode.BAD_INPUT, message):
                    raise InputError(message)
                case Failed(_, message, traceback):
                    for line in traceback.splitlines():
                        tell(line)
                    outcome = Outcome(failure=describe_failure(message, printed))
    return outcome
