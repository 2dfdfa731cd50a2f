"""The sizes that a job can run at, with the same global batch."""

import contextlib
import copy
from collections.abc import Sequence

from meshwright.spec import Document, InputError, parse_job
from meshwright.spec.meshes import check_batch, plain_mesh
from meshwright_service.cluster import Node
from meshwright_service.scheduler.placement import Demand
from meshwright_service.store import Job, Update

# Sizes just past the cluster's are checked too, so that a job can say how many hosts it waits for.
_SIZES_AHEAD = 16


def sizes_of(job: Job) -> tuple[Demand, ...]:
    """Largest first, as far as `find_sizes` has come."""
    full = Demand.of(job.full_spec)
    if not job.recovery.smaller_hosts:
        return (full,)
    return full, *(full.on(n) for n in reversed(job.recovery.smaller_hosts) if n > job.recovery.too_small)


def find_sizes(update: Update, nodes: Sequence[Node]) -> None:
    """Checks the sizes that have come within the cluster's reach, so the work is bounded by its size."""
    document, recovery = update.job.full_spec, update.job.recovery
    full = Demand.of(document)
    if recovery.sizes_checked_to + full.hosts_at_a_time >= full.hosts:
        return
    least = Demand.least_of(document).hosts
    room = sum(node.cpus if full.platform == "cpu" else node.chips // full.chips_per_host for node in nodes)
    stride = full.hosts_at_a_time
    first = max(least, recovery.sizes_checked_to + stride)
    if not (counts := range(first, min(max(room, least) + _SIZES_AHEAD * stride, full.hosts), stride)):
        return
    spec, found = parse_job(document, may_be_prepared=True).replace("parallelism", mesh=None), []
    for size in map(full.on, counts):
        with contextlib.suppress(InputError):  # No mesh of this size divides the batch.
            smaller = spec.replace("resources", hosts=size.hosts, slices=size.slices)
            if spec.has_own_family:  # Only a worker knows how else it can be split.
                check_batch(smaller, smaller.resources.devices)
            plain_mesh(smaller)
            found.append(size.hosts)
    update.set_recovery(smaller_hosts=(*recovery.smaller_hosts, *found), sizes_checked_to=counts[-1])


def spec_at(job: Job, size: Demand) -> Document:
    """On fewer hosts the workers plan the mesh afresh, and the other choices that the user left open."""
    spec = {name: copy.copy(section) for name, section in job.full_spec.items()}
    if size.hosts < spec["resources"]["hosts"]:
        spec["resources"] |= {"hosts": size.hosts, "slices": size.slices}
        spec["parallelism"].pop("mesh", None)
        asked = job.requested.get("training") or {}
        spec["training"] |= {
            "remat": asked.get("remat") or "auto",
            "microbatch_size": asked.get("microbatch_size"),
        }
    return spec
