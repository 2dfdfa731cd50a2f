"""From the JSON that a client sent to a spec that this cluster can run."""

import collections
import json
import os

from meshwright.hardware import CHIPS
from meshwright.spec import Document, InputError, JobSpec, Offer, parse_job, resolve_resources
from meshwright.spec.documents import MOST_BYTES
from meshwright_service.cluster import Capacity
from meshwright_service.scheduler import Demand, shortage

_MOST_DEPTH = 32


def parse_object(field: str, text: str) -> Document:
    if len(text.encode()) > MOST_BYTES:
        raise InputError(f"{field}: it may have at most {MOST_BYTES // 1024} KiB.")
    try:
        document = json.loads(text)
    except ValueError as error:
        raise InputError(f"{field}: not valid JSON: {error}.") from None
    except RecursionError:
        raise InputError(f"{field}: values may nest at most {_MOST_DEPTH} deep.") from None
    if not isinstance(document, dict):
        raise InputError(f"{field}: expected a JSON object.")
    level: list = [document]
    for _ in range(_MOST_DEPTH + 1):
        nested = [value for value in level if isinstance(value, dict | list)]
        level = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
    if level:
        raise InputError(f"{field}: values may nest at most {_MOST_DEPTH} deep.")
    return document


def fit(document: Document, capacity: Capacity, before: JobSpec | None = None) -> JobSpec:
    """Checks a job and resolves its resources. A job that ran `before` stays on that kind of chip."""
    spec = parse_job(document)
    _check_paths(spec)
    asked = spec.resources
    if before is not None and asked.accelerator in (None, before.resources.accelerator):
        topology = asked.topology or before.resources.topology
        spec = spec.replace("resources", accelerator=before.resources.accelerator, topology=topology)
    offer = _offer(spec, capacity)
    if offer.topology and offer.devices_per_host == 4 and not (asked.hosts or asked.devices_per_host):
        # An eight-chip slice is one host or two, and the cluster knows which.
        spec = spec.replace("resources", devices_per_host=4)
    spec = resolve_resources(spec, offer)
    if not capacity.can_grow and (lack := shortage(Demand.of(spec.document()), capacity.nodes)):
        advice = "Ask for less, or serve with --ray-address"
        raise InputError(f"{lack} {advice}{' or more --cpu-hosts' * (offer.accelerator == 'cpu')}.")
    return spec


def _offer(spec: JobSpec, capacity: Capacity) -> Offer:
    """The commonest kind of node among those that suit the job."""
    asked = spec.resources
    if asked.accelerator == "cpu":
        return Offer()
    kinds = collections.Counter(
        Offer(node.accelerator, devices_per_host=node.chips, topology=node.topology or None)
        for node in capacity.nodes
        if node.chips
        and (asked.accelerator is None or Demand(asked.accelerator, 1, 1).accepts(node))
        and asked.topology in (None, node.topology)
    )
    if kinds:
        return kinds.most_common(1)[0][0]
    if asked.accelerator is None and asked.topology:
        examples = ", ".join(name for name, chip in CHIPS.items() if chip.platform == "tpu")
        raise InputError(
            f"resources.topology: the cluster has no {asked.topology} slice. "
            f"Leave the key out, or set resources.accelerator ({examples})."
        )
    return Offer(asked.accelerator or "cpu")


def _check_paths(spec: JobSpec) -> None:
    data = spec.data
    sources = [("data.train", data.train), ("data.eval", data.eval or ())]
    paths = [(key, path) for key, values in sources for path in values if not path.startswith("builtin:")]
    for key, path in (
        *paths,
        ("data.cache", data.cache),
        ("checkpoint.directory", spec.checkpoint.directory),
    ):
        if path is not None and not os.path.isabs(path):
            raise InputError(f"{key}: {path} is relative. Use an absolute path that the workers can see.")
