"""Meshes, layouts, and placing arrays on them."""

from meshwright.sharding.layout import Axes, Layout, active_layout, constrain
from meshwright.sharding.mesh import make_mesh
from meshwright.sharding.trees import Weight, shardings_for

__all__ = ["Axes", "Layout", "Weight", "active_layout", "constrain", "make_mesh", "shardings_for"]
