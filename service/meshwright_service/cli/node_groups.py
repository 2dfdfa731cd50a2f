"""Which of a cluster's nodes can be checked now, as one job for each kind of node."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from meshwright.hardware.chips import CHIPS, OTHER_TPU, Chip, is_other_tpu
from meshwright_client import Node


@dataclass(frozen=True)
class NodeGroup:
    name: str
    nodes: tuple[Node, ...]
    resources: dict[str, Any]
    """What its job asks for. No job can name its nodes, so the scheduler may still choose others."""


def group_nodes(nodes: Sequence[Node], only: Chip | None) -> tuple[list[NodeGroup], dict[str, str]]:
    """Returns the groups, and why each other node is left out, by id. `only` keeps the nodes of that chip."""
    left_out = {node.id: why for node in nodes if (why := _obstacle(node, only))}
    kinds = collections.defaultdict(list)
    for node in nodes:
        if node.id not in left_out and node.avoided and _has_substitute(node, nodes, left_out):
            left_out[node.id] = "it is avoided after faults, and gets a job only while all its peers are idle"
        if node.id not in left_out:
            kinds[node.accelerator, node.chips, node.topology].append(node)
    groups = []
    for members in kinds.values():
        group = (
            _tpu_group(members, only or CHIPS[members[0].accelerator])
            if members[0].slice
            else _group(members)
        )
        taken = group.nodes if group else ()
        left_out |= {node.id: "its slice is not whole and idle" for node in members if node not in taken}
        if group:
            groups.append(group)
    return groups, left_out


def _obstacle(node: Node, only: Chip | None) -> str | None:
    if only and not _is_node_of(node, only):
        return f"it is not a node of {only.name}"
    if not only and node.accelerator not in CHIPS:
        return f"its accelerator, {node.accelerator}, is not known"
    if not (node.chips or node.cpu_hosts):
        return "it runs no jobs"
    if node.draining:
        return "it is draining"
    if node.job_ids:
        return f"it is busy with {', '.join(node.job_ids)}"
    if node.free_chips < node.chips or not (node.chips or node.free_cpu_hosts):
        return "something outside Meshwright holds it"
    return None


def _is_node_of(node: Node, chip: Chip) -> bool:
    if chip.offered_as == OTHER_TPU:
        return is_other_tpu(node.accelerator)
    return node.accelerator in (chip.offered_as, chip.name)


def _has_substitute(node: Node, nodes: Sequence[Node], left_out: dict[str, str]) -> bool:
    """The scheduler would wait for a busy node of the same chip before it took an avoided one."""
    return any(
        other.id in left_out
        and other.accelerator == node.accelerator
        and not (other.avoided or other.draining)
        for other in nodes
        if other.chips or other.cpu_hosts
    )


def _group(nodes: list[Node]) -> NodeGroup:
    first = nodes[0]
    if not first.chips:
        # One node that can hold two hosts gets both, so that collectives between hosts are tried too.
        hosts = len(nodes) if len(nodes) > 1 else min(first.free_cpu_hosts, 2)
        return NodeGroup("cpu", tuple(nodes), {"accelerator": "cpu", "hosts": hosts, "devices_per_host": 1})
    resources = {"accelerator": first.accelerator, "hosts": len(nodes), "devices_per_host": first.chips}
    return NodeGroup(f"{first.chips} x {first.accelerator}", tuple(nodes), resources)


def _tpu_group(nodes: list[Node], chip: Chip) -> NodeGroup | None:
    first = nodes[0]
    size = math.prod(map(int, first.topology.split("x"))) if first.topology else None
    idle = collections.Counter(node.slice for node in nodes)
    # For a TPU that the table lacks, Ray's count may be of chips or of devices.
    chips = min(first.chips, chip.most_chips_on_one_host) if is_other_tpu(first.accelerator) else first.chips
    whole = tuple(node for node in nodes if idle[node.slice] * chips == size)
    if not whole:
        return None
    resources = {
        "accelerator": chip.like or chip.name,
        "topology": first.topology,
        "slices": len({node.slice for node in whole}),
        "devices_per_host": chips * chip.devices_per_chip,
    }
    return NodeGroup(f"{first.accelerator} {first.topology}", whole, resources)
