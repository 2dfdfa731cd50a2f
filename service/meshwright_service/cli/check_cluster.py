"""`meshwright check --cluster`: one script job for each kind of node, one after the other."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from meshwright.diagnosis.chips_file import check_can_save
from meshwright.diagnosis.figures import Figures
from meshwright.diagnosis.job import Outcome, check_job, describe_failure
from meshwright.diagnosis.verdicts import Check
from meshwright.hardware import CHIPS
from meshwright.hardware.links import scope_name
from meshwright.spec import InputError, parse_job
from meshwright_client import Client, Job, JobStatus, Node, ServiceError
from meshwright_client.report import rate_text
from meshwright_service.cli.node_groups import NodeGroup, group_nodes
from meshwright_service.cli.terminal import tell

QUEUE_SECONDS = 20.0
"""How long a check waits for nodes that were idle when it began."""
_POLL_SECONDS = 0.2


def check_cluster(overrides: dict[str, Any], save: str | None) -> tuple[list[Outcome], Check]:
    """Also returns the check that says which nodes were left out."""
    for key in overrides:
        if key.partition(".")[0] == "resources" and key != "resources.accelerator":
            raise InputError(f"--set: with --cluster the nodes decide {key[:80]}. Leave it out.")
    asked = parse_job(check_job(overrides)).resources
    only = asked.chip if asked.accelerator else None
    outcomes, checked = [], set[str]()
    with Client(notify=tell) as client:
        nodes = client.cluster().nodes
        groups, left_out = group_nodes(nodes, only)
        if save is not None:
            _check_one_kind(save, groups)
        for group in groups:
            resources = {f"resources.{key}": value for key, value in group.resources.items()}
            job = client.submit(check_job(resources | overrides))
            tell(f"Job {job.id} checks the {group.name} nodes.")
            status, waited_for = _finish(job)
            if status.state == "succeeded":
                figures = _with_addresses(Figures.of(status.result), nodes)
                outcomes.append(Outcome(figures, chip=only, group=group.name))
                _keep_links(client, job, group)
                checked |= {host.machine for host in figures.hosts}
                why = "the scheduler gave its check to another node"
            elif waited_for:
                why = f"job {job.id} did not get it. {waited_for.rstrip('.')}"
            else:
                reason = f"Job {job.id} {status.state}. {status.reason or ''}".strip()
                printed = [line.text for line in job.logs()]
                outcomes.append(Outcome(failure=describe_failure(reason, printed), group=group.name))
                why = f"job {job.id} {status.state}"
            left_out |= dict.fromkeys((node.id for node in group.nodes), why)
    return outcomes, _coverage(nodes, checked, left_out)


def _check_one_kind(name: str, groups: Sequence[NodeGroup]) -> None:
    kinds = sorted({group.resources["accelerator"] for group in groups if group.nodes[0].chips})
    if len(kinds) > 1:
        choice = f"Choose one with --set resources.accelerator={kinds[0]}."
        raise InputError(f"--save: the cluster has {' and '.join(kinds)}. {choice}")
    if groups:
        check_can_save(name, CHIPS[kinds[0] if kinds else "cpu"])


def _finish(job: Job) -> tuple[JobStatus, str | None]:
    """The job's last status, and why it waited if it never left the queue. Ctrl-C stops the job too."""
    deadline = time.monotonic() + QUEUE_SECONDS
    try:
        while not (status := job.status(reconnect=True)).ended:
            if status.state not in ("queued", "restarting"):
                deadline = time.monotonic() + QUEUE_SECONDS
            elif status.reason and time.monotonic() > deadline:
                job.stop(now=True)
                return job.wait(), status.reason
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        job.stop(now=True)
        raise
    return status, None


def _keep_links(client: Client, job: Job, group: NodeGroup) -> None:
    """The verdicts are still worth printing if the service cannot keep the rates."""
    try:
        kept = client.keep_links(job.id)
    except ServiceError as error:
        tell(f"{group.name}: The service did not keep the links. {error}")
        return
    rates = " and ".join(
        f"{rate_text(link.bytes_per_second)} {scope_name(link.platform, link.scope)}" for link in kept.links
    )
    if rates:
        names = ", ".join(sorted(kept.links[0].variables))
        which = f" that set the same {names}" if names else ""
        tell(f"{group.name}: Later jobs{which} are planned with {rates}. `meshwright links` shows all rates.")
    for note in kept.notes:
        tell(f"{group.name}: {note}")


def _with_addresses(figures: Figures, nodes: Sequence[Node]) -> Figures:
    """Names each host as `meshwright cluster` does."""
    addresses = {node.id: node.host for node in nodes}
    hosts = (dataclasses.replace(host, name=addresses.get(host.machine, host.name)) for host in figures.hosts)
    return dataclasses.replace(figures, hosts=tuple(hosts))


def _coverage(nodes: Sequence[Node], checked: set[str], left_out: dict[str, str]) -> Check:
    """Busy nodes are normal, so this check fails only if no node was checked."""
    missed = [node for node in nodes if node.id not in checked]
    detail = f"Checked {len(nodes) - len(missed)} of {len(nodes)} nodes."
    for why in dict.fromkeys(left_out[node.id] for node in missed):
        hosts = ", ".join(node.host for node in missed if left_out[node.id] == why)
        detail += f" Not checked: {hosts}, since {why}."
    return Check("nodes", bool(checked), detail, tuple(node.host for node in missed))
