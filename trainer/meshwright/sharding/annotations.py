"""The logical axes that models give their parameters, in NNX and in Linen."""

from typing import Any

from flax import nnx
from flax.core import meta

from meshwright.sharding.layout import Axes

# Ours, and then NNX's own key under each name that it has had.
_METADATA_KEYS = ("axes", "out_sharding", "sharding_names", "sharding")


class Weight(nnx.Param):
    """A parameter that names its logical axes: `Weight(array, axes=("embed", "mlp"))`.

    Stacking layers adds leading dimensions, which `axes` does not name and which are never split.
    """


def is_box(node: Any) -> bool:
    """Whether a node only wraps an array, and so is no part of that array's name."""
    return isinstance(node, nnx.Variable | meta.AxisMetadata)


def axes_of(box: Any) -> Axes | None:
    if isinstance(box, nnx.Variable):
        metadata = box.get_metadata()
        names = next((metadata[key] for key in _METADATA_KEYS if metadata.get(key) is not None), None)
    else:
        names = getattr(box, "names", None)
    names = getattr(names, "spec", names)
    return None if names is None else tuple(names)
