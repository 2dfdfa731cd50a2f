"""How many prompts a device answers at once between steps. A plan and a worker come to the same number."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

from meshwright.spec import JobSpec
from meshwright.spec.mesh_axes import MeshSpec
from meshwright.spec.objective import GrpoSpec

_SHARE_OF_FREE_MEMORY = 0.8
"""The estimate errs, and the allocator leaves gaps."""


class Wave(NamedTuple):
    prompts: int
    """Over all devices."""
    bytes: int
    """On a device, beside the train state: the KV cache and working memory."""


def largest_wave(spec: JobSpec, mesh: MeshSpec, bytes_for: Callable[[int], int], free: float) -> Wave:
    """`bytes_for` takes a count of prompts, and `free` is what the train state leaves of a device."""
    assert isinstance(spec.objective, GrpoSpec)
    shards = mesh.batch_shards * mesh.shards("sequence")
    most = math.ceil(spec.training.batch_size / shards)
    if not (own := spec.objective.prompts_at_once):
        room = _SHARE_OF_FREE_MEMORY * free
        own = bisect.bisect(range(2, most + 1), room, key=lambda count: bytes_for(count * shards)) + 1
        own = math.ceil(most / math.ceil(most / own))  # As few waves, and all about as large.
    prompts = min(own, most) * shards
    return Wave(prompts, bytes_for(prompts))
