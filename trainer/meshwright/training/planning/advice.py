"""The smallest change that makes a job fit."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from meshwright.hardware.torus import squarest
from meshwright.planner.report import size_text
from meshwright.spec import JobSpec
from meshwright.spec.job import ResourcesSpec
from meshwright.training.planning.candidates import HEADROOM, Candidate, candidates
from meshwright.training.planning.tracing import TracedJob, limit_of, machine_of

# More slices add no room, since only `data` crosses them.
_MOST_CHIPS_IN_SLICE = {2: 256, 3: 4096}
_MOST_HOSTS = 256


def smallest_request(traced: TracedJob, spec: JobSpec) -> str:
    """One sentence of advice. The hardware doubles until the job fits, and the batch grows only if needed."""
    training = spec.training
    leanest = "offload" if traced.can_offload else "full"
    given = {
        "parallelism.mesh": spec.parallelism.mesh is not None,
        "training.remat": training.remat not in ("auto", leanest),
        "training.microbatch_size": (training.microbatch_size or 1) > 1,
    }
    fixed = [key for key, is_given in given.items() if is_given]
    for some in (some for count in range(len(fixed)) for some in itertools.combinations(fixed, count + 1)):
        if found := _best(traced, _without(spec, some)):
            own = spec.resources
            shape = f"resources.hosts: {own.hosts}, devices_per_host: {own.devices_per_host}"
            return f"It fits on the same hardware ({shape}) without {' and '.join(some)}, {_text(found)}."
    spec, keys = _without(spec, fixed), " and ".join(fixed)
    for grows_batch in (False, True):
        for resources, request in _larger(spec.resources):
            larger = spec.replace("resources", **resources)
            if grows_batch:
                rows = math.lcm(training.batch_size, larger.resources.devices)
                if rows == training.batch_size or not _state_fits(traced, larger):
                    continue
                larger = larger.replace("training", batch_size=rows)
                request += f" and training.batch_size: {rows}"
            if _state_fits(traced, larger) and (found := _best(traced.of(larger), larger)):
                without = f", without {keys}" if keys else ""
                return f"The smallest request that fits is {request}{without}, {_text(found)}."
    smaller = "shorter rows, a smaller model" if spec.data else "a smaller model"
    return (
        f"No number of {spec.resources.accelerator} chips fits it. Use {smaller} or a chip with more memory."
    )


def _without(spec: JobSpec, keys: Sequence[str]) -> JobSpec:
    for section, key in (key.split(".") for key in keys):
        spec = spec.replace(section, **{key: "auto" if key == "remat" else None})
    return spec


def _larger(resources: ResourcesSpec) -> Iterator[tuple[dict[str, Any], str]]:
    """Each larger set of resources, and how a job asks for it."""
    chip, slices = resources.chip, resources.slices
    assert resources.hosts is not None
    assert resources.devices_per_host is not None
    if chip.platform == "tpu":
        cores = chip.devices_per_chip
        for chips in _doublings(
            resources.devices // slices // cores, _MOST_CHIPS_IN_SLICE[chip.topology_rank]
        ):
            topology = "x".join(map(str, squarest(chips, chip.topology_rank)))
            on_host = chips if chips <= chip.most_chips_on_one_host else 4
            keys = {
                "topology": topology,
                "hosts": slices * chips // on_host,
                "devices_per_host": on_host * cores,
            }
            yield keys, f"resources.topology: {topology} ({slices * chips} chips, hosts: {keys['hosts']})"
        return
    on_host = resources.devices_per_host
    if chip.platform == "gpu":
        for on_host in _doublings(resources.devices_per_host, chip.most_chips_on_one_host):
            yield {"devices_per_host": on_host}, f"resources.devices_per_host: {on_host}"
    for hosts in _doublings(resources.hosts, _MOST_HOSTS):
        keys = {"hosts": hosts, "devices_per_host": on_host}
        apart = " (each host on a machine of its own)" if chip.platform == "cpu" else ""
        yield keys, f"resources.hosts: {hosts} with devices_per_host: {on_host}{apart}"


def _doublings(above: int, most: int) -> list[int]:
    return [2**power for power in range(above.bit_length(), most.bit_length())]


def _state_fits(traced: TracedJob, spec: JobSpec) -> bool:
    return traced.state_bytes / spec.resources.devices < (limit_of(machine_of(spec)) or math.inf)


def _best(traced: TracedJob, spec: JobSpec) -> Candidate | None:
    room = HEADROOM * (limit_of(machine_of(spec)) or math.inf)
    return next((way for way in candidates(traced, spec)[:1] if way.estimate.peak_bytes <= room), None)


def _text(way: Candidate) -> str:
    return f"at {size_text(way.estimate.peak_bytes)} a device"
