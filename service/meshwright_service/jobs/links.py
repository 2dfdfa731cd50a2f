"""From a check that has run on the cluster to the links that later jobs are planned with."""

import json
import time
from collections.abc import Sequence

from meshwright.diagnosis.figures import Figures
from meshwright.diagnosis.job import MEASURING_ENTRY, users_variables
from meshwright.diagnosis.trusted_rates import links_to_keep
from meshwright.hardware import CHIPS
from meshwright.hardware.links import MeasuredLink, links_for
from meshwright.spec import JobPlan, JobSpec
from meshwright.spec.credentials import without_credentials
from meshwright_service.cluster import Node
from meshwright_service.jobs.errors import Conflict
from meshwright_service.store import Job


def links_of_check(
    job: Job, result: str | None, nodes: Sequence[Node]
) -> tuple[list[MeasuredLink], list[str]]:
    """Also returns a sentence for each rate that is not kept. `result` is None unless the job succeeded."""
    if job.spec.get("script", {}).get("entry") != MEASURING_ENTRY or "code" in job.spec:
        raise Conflict(f"Job {job.id} is not a check. Run `meshwright check --cluster`.")
    if result is None:
        raise Conflict(f"Job {job.id} is {job.state}. Only a check that has succeeded has figures.")
    try:
        figures = Figures.of(json.loads(result))
    except ValueError:
        raise Conflict(
            f"The figures of job {job.id} cannot be read. Install the service's Meshwright on the nodes."
        ) from None
    if figures.platform == "cpu":  # The planner measures a CPU for each plan.
        return [], []
    environment = job.spec["environment"]
    variables = users_variables(environment["variables"])
    if environment["pip"] or environment["secrets"] or without_credentials(variables) != variables:
        return [], ["No links are kept, since the check had packages or secrets that other jobs lack."]
    if why := _wrong_nodes(figures, nodes):
        return [], [f"No links are kept, since {why}."]
    measured_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(job.queued_at))
    return links_to_keep(figures, job.id, measured_at, variables)


def _wrong_nodes(figures: Figures, nodes: Sequence[Node]) -> str | None:
    by_id = {node.id: node for node in nodes}
    for index, host in enumerate(figures.hosts):
        chips = [chip for chip in figures.chips if chip.host == index]
        if (node := by_id.get(host.machine)) is None:
            return f"{host.name} has left the cluster"
        if figures.platform == "tpu" and node.accelerator not in CHIPS:
            continue  # A TPU job has whole hosts, and only a chips file describes these.
        if len(chips) != node.chips * CHIPS[node.accelerator].devices_per_chip:
            return f"the check had only part of {node.host}, where other jobs may have disturbed it"
        if not CHIPS[node.accelerator].describes(chips[0].kind):
            return f"{node.host} is offered as {node.accelerator}, and its chips are {chips[0].kind}"
    return None


def notes_on_kept_layout(plan: JobPlan, spec: JobSpec, measured: Sequence[MeasuredLink]) -> list[str]:
    """For a resume that keeps `plan`, if a check has measured its links since it was made."""
    resources = spec.resources
    assert resources.devices_per_host is not None
    variables = spec.environment.variables
    now = links_for(measured, resources.chip, resources.devices, resources.devices_per_host, variables)
    for planned in plan.links:
        link = now.get("link" if planned.where.startswith("within") else "network")
        if link and planned.source != "given" and link.measured_at != planned.measured_at:
            return [
                "The job keeps its layout, which was planned before the last check of the links. "
                "`meshwright plan` shows the best one now, to give as parallelism.mesh."
            ]
    return []
