"""Meshes, layouts, and placing pytrees on them."""

from meshwright.sharding.annotations import Weight
from meshwright.sharding.choose_layout import Rules, shardings_for
from meshwright.sharding.init import init_sharded
from meshwright.sharding.layout import Layout, constrain
from meshwright.sharding.layout_table import describe
from meshwright.sharding.mesh import make_mesh
from meshwright.sharding.placement import reshard, shard_batch
from meshwright.sharding.vmap import sharded_vmap

__all__ = [
    "Layout",
    "Rules",
    "Weight",
    "constrain",
    "describe",
    "init_sharded",
    "make_mesh",
    "reshard",
    "shard_batch",
    "sharded_vmap",
    "shardings_for",
]
