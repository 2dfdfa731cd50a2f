"""A gang's placement group and agents. They are detached and named, so the next service finds them.

An agent that Ray starts in the group is named after it. The names of spares are in Ray's own store.
"""

import contextlib
import json
import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import ray
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from meshwright_service.cluster import packages
from meshwright_service.cluster.agent import Agent
from meshwright_service.cluster.resources import bundle_of, selector_of
from meshwright_service.cluster.survey import live_nodes
from meshwright_service.store import Gang, Rank

AgentHandle = Any

# One call waits for events while another gives an order, and a dead service may have left more.
_RemoteAgent: Any = ray.remote(max_concurrency=8)(Agent)  # type: ignore[call-overload]
_remote_runtime_env: Any = ray.remote(packages.runtime_env)
_SPARES = b"meshwright"
_SETTLE_SECONDS = 3.0
_POLL_SECONDS = 0.02


class Spare(NamedTuple):
    name: str
    agent: AgentHandle


def ask_for_environment(name: str, rank: Rank, spec: dict[str, Any], code: Any) -> Any:
    """A call that gives the rank's `runtime_env`, or why it can have none."""
    options = {"num_cpus": 0, "label_selector": selector_of(rank.node)}
    return _remote_runtime_env.options(**options).remote(spec, code, name)


def reserve(name: str, gang: Gang, accelerator: str) -> PlacementGroup | None:
    """Asks for all hosts at once. None if a node has left."""
    nodes = live_nodes()
    if any(rank.node not in nodes for rank in gang.ranks):
        return None
    return ray.util.placement_group(
        [bundle_of(rank, accelerator, nodes[rank.node]) for rank in gang.ranks],
        name=name,
        lifetime="detached",
        bundle_label_selector=[selector_of(rank.node) for rank in gang.ranks],
    )


def start_agent(
    name: str, group: PlacementGroup, index: int, environment: dict[str, Any] | None
) -> AgentHandle:
    """Ray starts it when the group has its hosts, and tells it which chips are its own."""
    bundle = group.bundle_specs[index]
    return _RemoteAgent.options(
        name=f"{name}-{index}",
        lifetime="detached",
        num_cpus=bundle.get("CPU", 0),
        num_gpus=bundle.get("GPU", 0),
        resources={"TPU": bundle["TPU"]} if "TPU" in bundle else {},
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        runtime_env=environment,
    ).remote()


def start_spare(name: str, node_id: str) -> Spare:
    options = {"name": name, "lifetime": "detached", "num_cpus": 0, "label_selector": selector_of(node_id)}
    return Spare(name, _RemoteAgent.options(**options).remote(is_spare=True))


def engage(name: str, spares: Mapping[int, Spare]) -> None:
    """Notes which spare serves which rank. It must come before they are called, which ends their leases."""
    if spares:
        names = json.dumps({index: spare.name for index, spare in spares.items()})
        internal_kv._internal_kv_put(name.encode(), names.encode(), namespace=_SPARES)


def disengage(name: str, spares: Mapping[int, Spare]) -> list[int]:
    """Makes these ranks' agents spares again, so that `release` leaves them. Returns the ranks that did."""
    if not spares:
        return []
    calls = {spare.agent.become_spare.remote(): index for index, spare in spares.items()}
    answered, _ = ray.wait(list(calls), num_returns=len(calls), timeout=_SETTLE_SECONDS)
    kept = [calls[call] for call in answered if call.future().exception() is None]
    rest = {index: spare for index, spare in _spares_of(name).items() if index not in kept}
    internal_kv._internal_kv_put(name.encode(), json.dumps(rest).encode(), namespace=_SPARES)
    return kept


def find(name: str, size: int) -> tuple[PlacementGroup | None, dict[int, AgentHandle]]:
    """The group, and by rank the agents that are still there."""
    try:
        group = ray.util.get_placement_group(name)
    except ValueError:
        return None, {}
    spares = _spares_of(name)
    found = {index: _named(f"{name}-{index}") or _named(spares.get(index)) for index in range(size)}
    return group, {index: agent for index, agent in found.items() if agent}


def release(name: str) -> None:
    """Ray ends the agents in a group that is removed, and a worker ends with its agent."""
    for agent in filter(None, map(_named, _spares_of(name).values())):
        ray.kill(agent)
    with contextlib.suppress(ValueError):
        _wait_until_settled(group := ray.util.get_placement_group(name))
        ray.util.remove_placement_group(group)
    internal_kv._internal_kv_del(name.encode(), namespace=_SPARES)


def release_strays(prefix: str, wanted: Collection[str]) -> None:
    """Releases the gangs that an earlier service no longer wanted, but had not released when it died."""
    groups = [
        each["name"] for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"
    ]
    for name in {*groups, *_gangs_with_spares(prefix)}:
        if name.startswith(prefix) and name not in wanted:
            release(name)


def working_spares(prefix: str) -> set[str]:
    return {spare for name in _gangs_with_spares(prefix) for spare in _spares_of(name).values()}


def _wait_until_settled(group: PlacementGroup) -> None:
    """Ray may never free the hosts of a group that is removed while it reserves them.

    Such a node runs no other job, and is never idle. A group that is still pending afterwards has no room.
    """
    deadline = time.monotonic() + _SETTLE_SECONDS
    while ray.util.placement_group_table(group)["state"] in ("PENDING", "PREPARED"):
        if time.monotonic() > deadline:
            return
        time.sleep(_POLL_SECONDS)


def _gangs_with_spares(prefix: str) -> list[str]:
    return [key.decode() for key in internal_kv._internal_kv_list(prefix.encode(), namespace=_SPARES)]


def _spares_of(name: str) -> dict[int, str]:
    stored = internal_kv._internal_kv_get(name.encode(), namespace=_SPARES)
    return {int(index): spare for index, spare in json.loads(stored or "{}").items()}


def _named(name: str | None) -> AgentHandle | None:
    with contextlib.suppress(ValueError):
        return ray.get_actor(name) if name else None
    return None
