"""Meshwright's trainer and sharding library.

Names are loaded on first use, because the service and the client import the parts that need no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshwright.checkpoint import restore
    from meshwright.ops import attend, contract, cross_entropy, embed, rms_norm
    from meshwright.planner import parallelize
    from meshwright.sharding import (
        Weight,
        constrain,
        describe,
        init_sharded,
        make_mesh,
        reshard,
        shard_batch,
        sharded_vmap,
        shardings_for,
    )
    from meshwright.task.definition import Loss, Task

_PUBLIC = {
    "checkpoint": ("restore",),
    "ops": ("attend", "contract", "cross_entropy", "embed", "rms_norm"),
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
    "task.definition": ("Loss", "Task"),
}

__all__ = [
    "Loss",
    "Task",
    "Weight",
    "attend",
    "constrain",
    "contract",
    "cross_entropy",
    "describe",
    "embed",
    "init_sharded",
    "make_mesh",
    "parallelize",
    "reshard",
    "restore",
    "rms_norm",
    "shard_batch",
    "sharded_vmap",
    "shardings_for",
]


def __getattr__(name: str) -> Any:
    for module, names in _PUBLIC.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
