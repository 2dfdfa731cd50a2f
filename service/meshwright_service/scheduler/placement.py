"""Which nodes a job gets: all of its hosts or none."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from meshwright.hardware.chips import CHIPS, OTHER_TPU, is_other_tpu
from meshwright.spec import Document
from meshwright.spec.job import ResourcesSpec
from meshwright_service.cluster import Node, Wish
from meshwright_service.store import Rank


@dataclass(frozen=True)
class Demand(Wish):
    """A job's resolved `resources`."""

    @classmethod
    def of(cls, spec: Document) -> "Demand":
        resources = spec["resources"]
        name = resources["accelerator"]
        if "custom_chip" in resources:
            # The job carries its chip. Validating it again would read the service's own chips file.
            name = ResourcesSpec.model_construct(**resources).chip.offered_as
        else:
            name = CHIPS[name].offered_as
        sizes = resources["hosts"], resources["devices_per_host"], resources.get("topology")
        return _demand(name, *sizes, resources["slices"])

    @classmethod
    def least_of(cls, spec: Document) -> "Demand":
        full, resources = cls.of(spec), spec["resources"]
        if resources.get("min_slices"):
            return full.on(resources["min_slices"] * full.hosts_at_a_time)
        return full.on(resources.get("min_hosts") or full.hosts)

    def on(self, hosts: int) -> "Demand":
        slices = hosts // self.hosts_at_a_time if self.platform == "tpu" else self.slices
        return _demand(self.accelerator, hosts, self.devices_per_host, self.topology, slices)

    @property
    def hosts_at_a_time(self) -> int:
        """By how many it shrinks or grows."""
        return self.hosts // self.slices if self.platform == "tpu" else 1

    def accepts(self, node: Node) -> bool:
        if self.platform == "cpu":
            return node.cpus > 0
        if node.accelerator not in CHIPS:
            return self.accelerator == OTHER_TPU and is_other_tpu(node.accelerator)
        any_gpu = self.accelerator == "gpu" and CHIPS[node.accelerator].platform == "gpu"
        return any_gpu or node.accelerator == self.accelerator

    def __str__(self) -> str:
        if self.platform == "tpu":
            return _count(self.slices, f"{self.accelerator} {self.topology} slice")
        if self.platform == "gpu":
            return f"{_count(self.hosts, 'host')} with {self.devices_per_host} x {self.accelerator}"
        return _count(self.hosts, "cpu host")


# A long queue has few sizes, and each pass asks for every job's.
_demand = functools.lru_cache(maxsize=4096)(Demand)


def place(demand: Demand, nodes: Sequence[Node]) -> tuple[Rank, ...] | None:
    """The job's ranks in order, on what is free, or None if it does not fit."""
    nodes = [node for node in nodes if demand.accepts(node)]
    if demand.platform == "tpu":
        slices = _free_slices(demand, nodes)[: demand.slices]
        ranks = tuple(
            Rank(node.id, node.host, chips=node.chips, slice=index)
            for index, members in enumerate(slices)
            for node in members
        )
        return ranks if len(slices) == demand.slices else None
    if demand.platform == "cpu":
        # Nodes with chips come last, since the jobs that use those need their processors too.
        nodes.sort(key=lambda node: (node.chips > 0, -node.free_cpus))
        chosen = _deal(demand.hosts, {node: node.free_cpus for node in nodes})
        return tuple(Rank(node.id, node.host, cpus=1) for node in chosen) or None
    # The fullest nodes first, which keeps whole ones for large jobs. Kinds of GPU are never mixed.
    nodes.sort(key=lambda node: node.free_chips)
    for kind in dict.fromkeys(node.accelerator for node in nodes):
        room = {n: n.free_chips // demand.devices_per_host for n in nodes if n.accelerator == kind}
        if chosen := _deal(demand.hosts, _fewest_domains(demand.hosts, room)):
            return tuple(Rank(node.id, node.host, chips=demand.devices_per_host) for node in chosen)
    return None


def usable(demand: Demand, nodes: Sequence[Node]) -> list[Node]:
    """Without nodes that are leaving, and with avoided ones only if the job could never run without them."""
    found = [node for node in nodes if not (node.draining or node.avoided)]
    for node in nodes:
        if node.avoided and not node.draining and shortage(demand, found):
            found.append(node)
    return found


def preparing_rank(demand: Demand, nodes: Sequence[Node]) -> Rank:
    """It holds nothing. A node that could train the job is the likeliest to see its files."""
    node = min(nodes, key=lambda node: (node.draining, not demand.accepts(node), node.avoided))
    return Rank(node.id, node.host)


def free_nodes(nodes: Iterable[Node], held: Iterable[Rank]) -> list[Node]:
    """What neither the cluster's other users nor the `held` ranks take."""
    cpus, chips = collections.Counter[str](), collections.Counter[str]()
    for rank in held:
        cpus[rank.node] += rank.cpus
        chips[rank.node] += rank.chips
    return [
        dataclasses.replace(
            node,
            free_cpus=max(node.free_cpus - cpus[node.id], 0),
            free_chips=max(node.free_chips - chips[node.id], 0),
        )
        for node in nodes
    ]


def shortage(demand: Demand, nodes: Sequence[Node]) -> str | None:
    """Why the job would not fit even if nothing else ran, or None if it would."""
    idle = list(map(_idle, nodes))
    if place(demand, idle):
        return None
    suitable = [node for node in nodes if demand.accepts(node)]
    if not suitable and demand.platform != "cpu":
        key = "accelerator"
    elif demand.platform == "tpu":
        key = (
            "slices" if _free_slices(demand, [node for node in idle if demand.accepts(node)]) else "topology"
        )
    elif demand.platform == "gpu" and all(node.chips < demand.devices_per_host for node in suitable):
        key = "devices_per_host"
    else:
        key = "hosts"
    return f"resources.{key}: the job needs {demand}, and the cluster has {_inventory(nodes)}."


def _idle(node: Node) -> Node:
    if (node.free_cpus, node.free_chips) == (node.cpus, node.chips):
        return node
    return dataclasses.replace(node, free_cpus=node.cpus, free_chips=node.chips)


def _deal(hosts: int, room: dict[Node, int]) -> list[Node]:
    """One host to each node in turn, with those on one node next to each other. Empty if they do not fit."""
    if sum(room.values()) < hosts:
        return []
    dealt = collections.Counter[Node]()
    while hosts:
        for node in [node for node in room if dealt[node] < room[node]][:hosts]:
            dealt[node] += 1
            hosts -= 1
    return list(dealt.elements())


def _fewest_domains(hosts: int, room: dict[Node, int]) -> dict[Node, int]:
    """The room in the fullest NVLink domain that holds the job, or else in as few as hold it together."""
    free = collections.Counter[str]()
    for node, count in room.items():
        free[node.link_domain] += count
    kept: dict[Node, int] = {}
    while free and (missing := hosts - sum(kept.values())) > 0:
        enough = [domain for domain in free if free[domain] >= missing]
        domain = min(enough, key=free.__getitem__) if enough else max(free, key=free.__getitem__)
        kept |= {node: count for node, count in room.items() if node.link_domain == domain}
        del free[domain]
    return kept


def _free_slices(demand: Demand, nodes: Sequence[Node]) -> list[list[Node]]:
    """Slices of the right shape with every host up and idle, each in the order of its workers."""
    slices = collections.defaultdict(list)
    # For a TPU that the table lacks, Ray's count may be of chips or of devices.
    sizes = (demand.chips_per_host, demand.devices_per_host)
    for node in sorted(nodes, key=lambda node: (node.slice, node.place_in_slice)):
        if node.topology == demand.topology and node.free_chips == node.chips and node.chips in sizes:
            slices[node.slice].append(node)
    return [members for members in slices.values() if len(members) == demand.hosts // demand.slices]


def _inventory(nodes: Sequence[Node]) -> str:
    kinds = collections.Counter(
        f"with {node.chips} x {node.accelerator}" + (f" ({node.topology})" if node.topology else "")
        for node in nodes
        if node.chips
    )
    parts = [f"{_count(count, 'host')} {kind}" for kind, count in kinds.items()]
    return ", ".join([*parts, _count(sum(node.cpus for node in nodes), "cpu host")])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
