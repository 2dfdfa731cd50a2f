"""From the JSON that a client sent to a spec that this cluster can run."""

import collections
import json
import os
from collections.abc import Set

from meshwright.hardware import CHIPS
from meshwright.launch.planning import check_plannable, usual_offer
from meshwright.spec import Document, InputError, JobSpec, Offer, parse_job, resolve_resources
from meshwright.spec.accelerators import describe_unknown
from meshwright.spec.credentials import HIDDEN
from meshwright.spec.documents import MOST_BYTES
from meshwright.spec.urls import is_url
from meshwright_client.wheels import wheels_of
from meshwright_service.cluster import Capacity, check_archive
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
    spec = _parse(document, before)
    asked = spec.resources
    if before is not None and asked.accelerator in (None, before.resources.accelerator):
        topology = asked.topology or before.resources.topology
        chip = asked.custom_chip or before.resources.custom_chip
        spec = spec.replace(
            "resources", accelerator=before.resources.accelerator, custom_chip=chip, topology=topology
        )
    spec = _resolve(spec, _offer(spec, capacity) or Offer())
    if not capacity.can_grow and (lack := shortage(Demand.least_of(spec.document()), capacity.nodes)):
        advice = "Ask for less, or serve with --ray-address"
        raise InputError(f"{lack} {advice}{' or more --cpu-hosts' * (spec.resources.accelerator == 'cpu')}.")
    return spec


def suppose(document: Document, capacity: Capacity) -> JobSpec:
    """As `fit`, for a job that is only planned, and so may ask for what the cluster lacks."""
    spec = _parse(document)
    check_plannable(spec)
    return _resolve(spec, _offer(spec, capacity) or usual_offer(spec.resources.chip))


def check_secrets(spec: JobSpec) -> None:
    for name in spec.environment.secrets:
        if name not in os.environ:
            raise missing_secret("environment.secrets", name)


def missing_secret(key: str, name: str) -> InputError:
    return InputError(
        f"{key}: {name} is not in the service's environment. "
        "Export it before you start `meshwright serve` or `meshwright run`."
    )


def files_in(code: bytes) -> Set[str] | None:
    """Checks an archive, and returns the names of its files. None if there is no archive."""
    return check_archive(code) if code else None


def check_code(spec: JobSpec, files: Set[str] | None, shares_files: bool) -> None:
    """Checks that a job has its code, and that its wheels are there as far as the service can tell."""
    if spec.code and files is None:
        raise InputError("code: the request has no archive of this folder. Send one in its code field.")
    if files is not None and not spec.code:
        raise InputError("code: the request has an archive, so the spec must name its folder.")
    for path, name in wheels_of(spec).items():
        if name is not None and name not in (files or ()):
            raise InputError(f"environment.pip: {path} is not in the code that the job was sent with.")
        if name is None and shares_files and not os.path.isfile(path):
            raise InputError(f"environment.pip: {path} does not exist.")


def _parse(document: Document, before: JobSpec | None = None) -> JobSpec:
    spec = parse_job(document, before=before)
    for key in (key for key, value in document.items() if HIDDEN in json.dumps(value)):
        raise InputError(f"{key}: a URL has {HIDDEN} where the service hid its own. Write them in again.")
    _check_paths(spec)
    return spec


def _resolve(spec: JobSpec, offer: Offer) -> JobSpec:
    asked = spec.resources
    is_flat = offer.topology is not None and offer.topology.count("x") == 1
    if is_flat and offer.devices_per_host == 4 and not (asked.hosts or asked.devices_per_host):
        # An eight-chip slice is one host or two, and the cluster knows which.
        spec = spec.replace("resources", devices_per_host=4)
    return resolve_resources(spec, offer)


def _offer(spec: JobSpec, capacity: Capacity) -> Offer | None:
    """The commonest kind of node among those that suit the job. None if it names a chip that none has."""
    asked = spec.resources
    if asked.accelerator == "cpu":
        return Offer()
    kinds = collections.Counter(
        Offer(node.accelerator, devices_per_host=node.chips, topology=node.topology or None)
        for node in capacity.nodes
        if node.chips
        and (asked.accelerator is None or Demand(asked.chip.offered_as, 1, 1).accepts(node))
        and asked.topology in (None, node.topology)
    )
    if asked.accelerator is None and kinds:
        known = collections.Counter({kind: n for kind, n in kinds.items() if kind.accelerator in CHIPS})
        if not known:
            raise InputError(describe_unknown("the cluster", kinds.most_common(1)[0][0].accelerator))
        kinds = known
        if spec.training.precision == "fp8":
            able = {kind: n for kind, n in known.items() if CHIPS[kind.accelerator].has_fp8}
            kinds = collections.Counter(able) or known
    if kinds:
        return kinds.most_common(1)[0][0]
    if asked.accelerator is None and asked.topology:
        examples = ", ".join(name for name, chip in CHIPS.items() if chip.platform == "tpu")
        raise InputError(
            f"resources.topology: the cluster has no {asked.topology} slice. "
            f"Leave the key out, or set resources.accelerator ({examples})."
        )
    return None if asked.accelerator else Offer()


def _check_paths(spec: JobSpec) -> None:
    data = spec.data
    paths = [(key, path) for key, path in (data.paths if data else ()) if not path.startswith("builtin:")]
    for key, path in (
        *paths,
        *(("environment.pip", path) for path in wheels_of(spec)),
        ("code", spec.code),
        ("data.cache", data.cache if data else None),
        ("checkpoint.directory", spec.checkpoint.directory),
        ("checkpoint.start_from.path", source.path if (source := spec.checkpoint.start_from) else None),
    ):
        if path is not None and not os.path.isabs(path) and not is_url(path):
            raise InputError(f"{key}: {path} is relative. Use an absolute path that the workers can see.")
