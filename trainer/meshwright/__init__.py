"""Meshwright's trainer and sharding library.

Names are loaded on first use, because the service and the client import the parts that need no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

_PUBLIC = {
    "checkpoint": ("restore",),
    "objectives.forward": ("Forward",),
    "objectives.objective": ("Objective",),
    "ops": ("attend", "contract", "cross_entropy", "embed", "log_probabilities", "rms_norm"),
    "planner": ("parallelize",),
    "sharding": (
        "Weight",
        "constrain",
        "describe",
        "init_sharded",
        "make_mesh",
        "reshard",
        "shard_batch",
        "sharded_vmap",
        "shardings_for",
    ),
    "spec.frozen": ("FrozenModel",),
    "task.definition": ("Loss", "Task"),
}


def __dir__() -> list[str]:
    return sorted(name for names in _PUBLIC.values() for name in names)


if TYPE_CHECKING:
    from meshwright.checkpoint import restore as restore
    from meshwright.objectives.forward import Forward as Forward
    from meshwright.objectives.objective import Objective as Objective
    from meshwright.ops import attend as attend
    from meshwright.ops import contract as contract
    from meshwright.ops import cross_entropy as cross_entropy
    from meshwright.ops import embed as embed
    from meshwright.ops import log_probabilities as log_probabilities
    from meshwright.ops import rms_norm as rms_norm
    from meshwright.planner import parallelize as parallelize
    from meshwright.sharding import Weight as Weight
    from meshwright.sharding import constrain as constrain
    from meshwright.sharding import describe as describe
    from meshwright.sharding import init_sharded as init_sharded
    from meshwright.sharding import make_mesh as make_mesh
    from meshwright.sharding import reshard as reshard
    from meshwright.sharding import shard_batch as shard_batch
    from meshwright.sharding import sharded_vmap as sharded_vmap
    from meshwright.sharding import shardings_for as shardings_for
    from meshwright.spec.frozen import FrozenModel as FrozenModel
    from meshwright.task.definition import Loss as Loss
    from meshwright.task.definition import Task as Task
else:
    __all__ = __dir__()


def __getattr__(name: str) -> Any:
    for module, names in _PUBLIC.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
