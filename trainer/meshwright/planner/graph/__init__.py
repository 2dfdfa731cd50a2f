"""From a jaxpr to a graph of operations, and how their dimensions line up."""
