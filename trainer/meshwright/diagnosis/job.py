"""A check as a script job, which the launcher and the scheduler already know how to start."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.diagnosis import nccl
from meshwright.diagnosis.figures import Figures
from meshwright.hardware import Chip
from meshwright.hardware.pool import POOL_VARIABLES
from meshwright.spec import Document, InputError, apply_overrides

STAGE_PREFIX = "Checking "
"""Begins the line that the lead prints as it starts a stage."""
STAGE_SECONDS = 300
"""A worker that spends longer in one stage prints its stacks and exits."""
MEASURING_ENTRY = "meshwright.diagnosis.measuring:measure"

_SECTIONS = ("resources", "environment")


@dataclass(frozen=True)
class Outcome:
    """The result of one check job: its figures, or else why it has none."""

    figures: Figures | None = None
    failure: str = ""
    chip: Chip | None = None
    """What the job ran as, which may be a chip of the user's own."""
    group: str = ""
    """Which of a cluster's nodes it was for, such as `4 x 8 h100`."""


def check_job(overrides: Mapping[str, Any]) -> Document:
    for key in overrides:
        if key.partition(".")[0] not in _SECTIONS:
            raise InputError(
                f"--set: {key[:80]} has no effect on a check. Set keys of resources or environment."
            )
    document = {
        "name": "check",
        "priority": -1000,  # It never takes hosts from a job.
        "recovery": {"max_retries": 0, "start_timeout_seconds": 2 * STAGE_SECONDS},
    }
    job = apply_overrides(document, overrides)
    environment = job["environment"] = job.get("environment") or {}
    variables = environment.get("variables", {}) if isinstance(environment, dict) else None
    if not isinstance(variables, dict):
        raise InputError("--set: give each variable as environment.variables.NAME=VALUE.")
    log = nccl.log_variables()
    if taken := sorted(log.keys() & variables.keys()):
        raise InputError(f"--set: the check sets {taken[0]} itself, to read NCCL's log. Leave it out.")
    # NCCL's buffers for each pair of GPUs lie outside JAX's pool.
    pool = {POOL_VARIABLES[0]: "0.5"} if variables.keys().isdisjoint(POOL_VARIABLES) else {}
    environment["variables"] = pool | variables | log
    job["script"] = {"entry": MEASURING_ENTRY, "args": {"nccl_log": log["NCCL_DEBUG_FILE"]}}
    return job


def users_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """A check's variables, without those for NCCL's log and JAX's pool, which have no effect on a link."""
    own = {*nccl.log_variables(), *POOL_VARIABLES}
    return {name: value for name, value in variables.items() if name not in own}


def describe_failure(reason: str, printed: list[str]) -> str:
    """Adds to `reason` the stage that was running, which it finds in the lines that the lead `printed`."""
    stages = [line.removeprefix(STAGE_PREFIX) for line in printed if line.startswith(STAGE_PREFIX)]
    if not stages:
        return reason
    return f"{reason.rstrip('.')}. It was checking {stages[-1]} A stage may take {STAGE_SECONDS} s."
