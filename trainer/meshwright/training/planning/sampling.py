"""How many prompts a device answers at once between steps. A plan and a worker come to the same number."""

import bisect
import functools
import math
from typing import Any, NamedTuple

from meshwright.spec.mesh_axes import MeshSpec
from meshwright.task.traits import Answering

_SHARE_OF_FREE_MEMORY = 0.8
"""The estimate errs, and the allocator leaves gaps."""


class Wave(NamedTuple):
    prompts: int
    """Over all devices."""
    bytes: int
    """On a device, beside the train state: the KV cache and working memory."""


def largest_wave(sampling: Answering, model: Any, mesh: MeshSpec, free: float) -> Wave:
    """`free` is what the train state leaves of a device."""
    bytes_for = functools.partial(sampling.bytes_for, model, mesh.all_sizes)
    shards = mesh.batch_shards * mesh.shards("sequence")
    most = math.ceil(sampling.prompts / shards)
    if not (own := sampling.at_once):
        room = _SHARE_OF_FREE_MEMORY * free
        own = bisect.bisect(range(2, most + 1), room, key=lambda count: bytes_for(count * shards)) + 1
        own = math.ceil(most / math.ceil(most / own))  # As few waves, and all about as large.
    prompts = min(own, most) * shards
    return Wave(prompts, bytes_for(prompts))
