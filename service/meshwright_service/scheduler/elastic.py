"""The sizes that a job can run at, with the same global batch."""

import contextlib
import copy
import functools
import json

from meshwright.spec import Document, InputError, parse_job
from meshwright.spec.choices import plain_mesh
from meshwright_service.scheduler.placement import Demand
from meshwright_service.store import Job


def sizes_of(job: Job) -> tuple[Demand, ...]:
    """Largest first."""
    full = job.recovery.full_spec or job.spec
    if not {"min_hosts", "min_slices"} & full["resources"].keys():
        return (Demand.of(full),)
    return tuple(size for size in _sizes(json.dumps(full)) if size.hosts > job.recovery.too_small)


def spec_at(job: Job, size: Demand) -> Document:
    """On fewer hosts the workers plan the mesh afresh, and the other choices that the user left open."""
    spec = copy.deepcopy(job.recovery.full_spec or job.spec)
    if size.hosts < spec["resources"]["hosts"]:
        spec["resources"] |= {"hosts": size.hosts, "slices": size.slices}
        spec["parallelism"].pop("mesh", None)
        asked = job.requested.get("training") or {}
        spec["training"] |= {
            "remat": asked.get("remat") or "auto",
            "microbatch_size": asked.get("microbatch_size"),
        }
    return spec


@functools.lru_cache(maxsize=1024)
def _sizes(text: str) -> tuple[Demand, ...]:
    document = json.loads(text)
    spec, full = (
        parse_job(document, may_be_prepared=True).replace("parallelism", mesh=None),
        Demand.of(document),
    )
    found = [full]
    for size in reversed(full.smaller(spec.resources.min_hosts, spec.resources.min_slices)):
        with contextlib.suppress(InputError):  # No mesh of this size divides the batch.
            plain_mesh(spec.replace("resources", hosts=size.hosts, slices=size.slices))
            found.append(size)
    return tuple(found)
