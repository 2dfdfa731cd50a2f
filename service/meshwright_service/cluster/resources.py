"""Translates between our nodes and ranks, and Ray's resources and labels."""

import re
from collections.abc import Iterable, Mapping

from ray.core.generated.gcs_pb2 import GcsNodeInfo  # type: ignore[attr-defined]

from meshwright.hardware.chips import CHIPS, OTHER_TPU
from meshwright_service.cluster.interface import Node, Wish
from meshwright_service.store import Rank

_NODE_ID = "ray.io/node-id"
_ACCELERATOR_TYPE = "ray.io/accelerator-type"
_SLICE_NAME = "ray.io/tpu-slice-name"
_TOPOLOGY = "ray.io/tpu-topology"
_WORKER_ID = "ray.io/tpu-worker-id"
_GPU_DOMAIN = "ray.io/gpu-domain"

# Ray's resource for each make of accelerator.
_RESOURCES = ("TPU", "GPU", "neuron_cores", "HPU", "NPU", "MLU", "RBLN", "FURIOSA", "MBLT", "TTNPU")
# The GPUs of AMD, Intel, MetaX and Apple have the same resource as NVIDIA's.
_NOT_NVIDIA = re.compile(r"amd-|intel-|mxc|apple|m\d(-|$)")
# Ray's labels for our chips, where they are not just our name in capitals.
_LABELS = {
    "a100": ("A100", "A100-40G", "A100-80G"),
    "v4": ("TPU-V4",),
    "v5e": ("TPU-V5LITEPOD",),
    "v5p": ("TPU-V5P",),
    "v6e": ("TPU-V6E",),
    "tpu7x": ("TPU-V7X",),
}


def node_of(entry: GcsNodeInfo, available: Mapping[str, float], draining: bool = False) -> Node:
    node_id, total, labels = entry.node_id.hex(), entry.resources_total, entry.labels
    (resource, accelerator), units = _offer(entry), units_per_chip(entry)
    place = labels.get(_WORKER_ID, "")
    return Node(
        id=node_id,
        host=entry.node_manager_address,
        cpus=int(total.get("CPU", 0)),
        free_cpus=int(available.get("CPU", 0)),
        accelerator=accelerator,
        chips=int(total.get(resource, 0)) // units,
        free_chips=int(available.get(resource, 0)) // units,
        slice=labels.get(_SLICE_NAME, node_id) if resource == "TPU" else "",
        topology=labels.get(_TOPOLOGY, ""),
        place_in_slice=int(place) if place.isdecimal() else 0,
        draining=draining,
        link_domain=labels.get(_GPU_DOMAIN, ""),
    )


def bundle_of(rank: Rank, accelerator: str, node: GcsNodeInfo) -> dict[str, float]:
    """What a rank reserves on its node."""
    if rank.cpus:
        return {"CPU": rank.cpus}
    if not rank.chips:
        # Preparing takes nothing that a running job holds. Ray refuses an empty bundle.
        return {"memory": 2**20}
    if accelerator != OTHER_TPU and CHIPS[accelerator].platform == "gpu":
        return {"GPU": rank.chips}
    # Ray's own libraries take a slice by this resource of its first host, so holding it keeps them off.
    heads = [name for name in node.resources_total if name.startswith("TPU-") and name.endswith("-head")]
    return {"TPU": rank.chips * units_per_chip(node), **dict.fromkeys(heads, 1)}


def selector_of(node_id: str) -> dict[str, str]:
    return {_NODE_ID: node_id}


def demand_of(wishes: Iterable[Wish]) -> tuple[list[dict[str, float]], list[dict[str, str]]]:
    """A bundle for each host, and the labels that its node must have."""
    bundles: list[dict[str, float]] = []
    selectors: list[dict[str, str]] = []
    for wish in wishes:
        labels = {_TOPOLOGY: wish.topology} if wish.topology else {}
        if wish.accelerator not in ("cpu", "gpu", OTHER_TPU):
            names = _LABELS.get(wish.accelerator, (wish.accelerator.upper(),))
            labels[_ACCELERATOR_TYPE] = names[0] if len(names) == 1 else f"in({','.join(names)})"
        amount = 1 if wish.platform == "cpu" else wish.chips_per_host
        bundles += [{wish.platform.upper(): amount}] * wish.hosts
        selectors += [labels] * wish.hosts
    return bundles, selectors


def units_per_chip(node: GcsNodeInfo) -> int:
    """KubeRay gives a TPU7x host one `TPU` for each chip. Left to itself, Ray finds one for each device."""
    resource, accelerator = _offer(node)
    chip, amount = CHIPS.get(accelerator), node.resources_total.get(resource, 0)
    return chip.devices_per_chip if chip and amount > chip.most_chips_on_one_host else 1


def _offer(node: GcsNodeInfo) -> tuple[str, str]:
    """Ray's resource for the node's chips, and our name for them."""
    resource = next((name for name in _RESOURCES if node.resources_total.get(name)), "")
    return resource, _accelerator(resource, node.labels.get(_ACCELERATOR_TYPE, "").lower())


def _accelerator(resource: str, kind: str) -> str:
    """`kind` is Ray's label, such as `a100-80g` or `tpu-v6e`. One that the table lacks keeps Ray's name."""
    if not resource:
        return "cpu"
    if resource == "TPU":
        ours = (name for name, labels in _LABELS.items() if kind.upper() in labels)
        name = next(ours, kind.removeprefix("tpu-"))
        if name in CHIPS and CHIPS[name].platform == "tpu":
            return name
        return f"{OTHER_TPU}-{name}" if name else OTHER_TPU
    if resource != "GPU" or _NOT_NVIDIA.match(kind):
        return kind if kind and kind not in CHIPS else resource.lower()
    # A label may add a size or a board to the name, after a hyphen.
    gpus = (name for name, chip in CHIPS.items() if chip.platform == "gpu" and not chip.variant_of)
    return next((name for name in gpus if f"{kind}-".startswith(f"{name}-")), "gpu")
