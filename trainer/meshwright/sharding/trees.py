"""Shardings for whole pytrees."""

from typing import Any

import jax
from flax import nnx

from meshwright.sharding.layout import Layout


class Weight(nnx.Param):
    """A parameter that names its logical axes: `Weight(array, axes=("embed", "mlp"))`.

    Stacking layers adds leading dimensions, which `axes` does not name and which are never split.
    """


def shardings_for(tree: Any, layout: Layout) -> Any:
    """A sharding for each array. Gradients and moments mirror the weights, so they inherit their axes."""

    def place(node: Any) -> Any:
        if not isinstance(node, Weight):
            return layout.sharding()
        return jax.tree.map(
            lambda x: layout.sharding((None,) * (x.ndim - len(node.axes)) + node.axes, x.shape), node
        )

    return jax.tree.map(place, tree, is_leaf=lambda node: isinstance(node, Weight))
