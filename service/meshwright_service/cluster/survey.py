"""Asks Ray's head what the cluster has."""

import collections
import functools
from collections.abc import Iterable

import ray
from ray.core.generated.gcs_pb2 import GcsNodeInfo  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup

from meshwright_service.cluster.census import COUNTED, Amounts, held_by_others
from meshwright_service.cluster.interface import Node
from meshwright_service.cluster.resources import node_of, units_per_chip
from meshwright_service.store import Gang

_CALL_SECONDS = 10


def live_nodes() -> dict[str, GcsNodeInfo]:
    """The live nodes by id. `ray.nodes()` has no deadline, and aborts this process if it meets a new head."""
    entries = internal_kv_get_gcs_client().get_all_node_info(_CALL_SECONDS, state_filter=GcsNodeInfo.ALIVE)
    return {node_id.hex(): entry for node_id, entry in entries.items()}


class Survey:
    def __init__(self, prefix: str) -> None:
        """`prefix` begins the name of each of our placement groups."""
        self._prefix = prefix
        self._others: dict[str, Amounts] = {}
        self._own_node = ray.get_runtime_context().get_node_id()
        self.permanent: frozenset[str] = frozenset()
        """The nodes that must never leave: the head, and the one that this service runs on."""
        self._gang_of = functools.lru_cache(4096)(self._look_up)

    def nodes(self, gangs: Iterable[Gang]) -> tuple[Node, ...]:
        """The cluster's nodes. `gangs` hold hosts or lately did, and are iterated after Ray has answered.

        Permanent nodes come first, so that work for which any node will do keeps no other from leaving.
        """
        head = internal_kv_get_gcs_client()
        entries = live_nodes()
        draining = head.get_draining_nodes(timeout=_CALL_SECONDS)
        usage = head.get_all_resource_usage(timeout=_CALL_SECONDS).resource_usage_data
        reserved = _by_node(gangs, {node_id: units_per_chip(entry) for node_id, entry in entries.items()})
        self._others = {
            (node := report.node_id.hex()): held_by_others(
                report.resources_total,
                report.resources_available,
                self._gang_of,
                reserved[node],
                self._others.get(node, {}),
            )
            for report in usage.batch
        }
        heads = (node_id for node_id, entry in entries.items() if entry.is_head_node)
        self.permanent = frozenset({self._own_node, *heads})
        nodes = []
        for node_id, entry in sorted(entries.items(), key=lambda x: (x[0] not in self.permanent, x[0])):
            others = self._others.get(node_id, {})
            free = {kind: entry.resources_total.get(kind, 0) - others.get(kind, 0) for kind in COUNTED}
            nodes.append(node_of(entry, free, draining=node_id in draining))
        return tuple(nodes)

    def _look_up(self, group_id: str) -> str | None:
        entry = ray.util.placement_group_table(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))
        name = entry["name"] if entry else ""
        return name.removeprefix(self._prefix) if name.startswith(self._prefix) else None


def _by_node(gangs: Iterable[Gang], units: dict[str, int]) -> dict[str, dict[str, collections.Counter[str]]]:
    reserved: dict[str, dict[str, collections.Counter[str]]] = collections.defaultdict(dict)
    for gang in gangs:
        for rank in gang.ranks:
            amounts = reserved[rank.node].setdefault(gang.name, collections.Counter())
            amounts.update(CPU=rank.cpus, GPU=rank.chips, TPU=rank.chips * units.get(rank.node, 1))
    return reserved
