"""Finds layouts: jaxpr, graph, costs, search, report."""

from meshwright.planner.functions import parallelize

__all__ = ["parallelize"]
