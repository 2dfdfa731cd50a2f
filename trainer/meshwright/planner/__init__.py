"""Chooses how to shard a program: it converts the jaxpr to a graph, costs layouts, and searches them."""

from meshwright.planner.functions import parallelize

__all__ = ["parallelize"]
