"""Between our nodes and ranks, and Ray's resources and labels."""

from collections.abc import Iterable, Mapping

from ray.core.generated.gcs_pb2 import GcsNodeInfo  # type: ignore[attr-defined]

from meshwright.hardware import CHIPS
from meshwright_service.cluster.interface import Node, Wish
from meshwright_service.store import Rank

_NODE_ID = "ray.io/node-id"
_ACCELERATOR_TYPE = "ray.io/accelerator-type"
_SLICE_NAME = "ray.io/tpu-slice-name"
_TOPOLOGY = "ray.io/tpu-topology"
_WORKER_ID = "ray.io/tpu-worker-id"


def node_of(entry: GcsNodeInfo, available: Mapping[str, float], draining: bool = False) -> Node:
    node_id, total, labels = entry.node_id.hex(), entry.resources_total, entry.labels
    accelerator = _accelerator(total, labels)
    chips = CHIPS[accelerator].platform.upper() if accelerator != "cpu" else ""
    place = labels.get(_WORKER_ID, "")
    return Node(
        id=node_id,
        host=entry.node_manager_address,
        cpus=int(total.get("CPU", 0)),
        free_cpus=int(available.get("CPU", 0)),
        accelerator=accelerator,
        chips=int(total.get(chips, 0)),
        free_chips=int(available.get(chips, 0)),
        slice=labels.get(_SLICE_NAME, node_id) if chips == "TPU" else "",
        topology=labels.get(_TOPOLOGY, ""),
        place_in_slice=int(place) if place.isdecimal() else 0,
        draining=draining,
    )


def bundle_of(rank: Rank, accelerator: str, node: GcsNodeInfo) -> dict[str, float]:
    """What a rank reserves on its node."""
    if rank.cpus:
        return {"CPU": rank.cpus}
    if not rank.chips:
        # Preparing takes nothing that a running job holds. Ray refuses an empty bundle.
        return {"memory": 2**20}
    if CHIPS[accelerator].platform == "gpu":
        return {"GPU": rank.chips}
    # Ray's own libraries take a slice by this resource of its first host, so holding it keeps them off.
    heads = [name for name in node.resources_total if name.startswith("TPU-") and name.endswith("-head")]
    return {"TPU": rank.chips, **dict.fromkeys(heads, 1)}


def selector_of(node_id: str) -> dict[str, str]:
    return {_NODE_ID: node_id}


def demand_of(wishes: Iterable[Wish]) -> tuple[list[dict[str, float]], list[dict[str, str]]]:
    """A bundle for each host, and the labels that its node must have."""
    bundles: list[dict[str, float]] = []
    selectors: list[dict[str, str]] = []
    for wish in wishes:
        platform, name = CHIPS[wish.accelerator].platform, wish.accelerator.upper()
        labels = {}
        if platform == "tpu":
            labels[_ACCELERATOR_TYPE] = f"TPU-{name.replace('V5E', 'V5LITEPOD')}"
            labels |= {_TOPOLOGY: wish.topology} if wish.topology else {}
        elif wish.accelerator not in ("cpu", "gpu"):
            labels[_ACCELERATOR_TYPE] = "in(A100,A100-40G,A100-80G)" if name == "A100" else name
        bundles += [{platform.upper(): 1 if platform == "cpu" else wish.devices_per_host}] * wish.hosts
        selectors += [labels] * wish.hosts
    return bundles, selectors


def _accelerator(total: Mapping[str, float], labels: Mapping[str, str]) -> str:
    """Ray's names are like H100, A100-80G and TPU-V5LITEPOD. A TPU that we do not know is left unused."""
    kind = labels.get(_ACCELERATOR_TYPE, "").lower()
    if total.get("TPU"):
        name = kind.removeprefix("tpu-").replace("v5litepod", "v5e")
        return name if name in CHIPS and CHIPS[name].platform == "tpu" else "cpu"
    if total.get("GPU"):
        name = kind.partition("-")[0]
        return name if name in CHIPS and CHIPS[name].platform == "gpu" else "gpu"
    return "cpu"
