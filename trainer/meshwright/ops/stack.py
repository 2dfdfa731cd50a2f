"""Running a stack of like layers."""

from collections.abc import Callable
from typing import TypeVar

import jax

from meshwright.ops.target import active_target

Layer = TypeVar("Layer")


def apply_stack(apply: Callable[[Layer, jax.Array], jax.Array], layers: Layer, x: jax.Array) -> jax.Array:
    """Applies each layer in turn. `layers` is one layer whose arrays are stacked along a leading axis."""
    target = active_target()
    # XLA's CPU backend copies a loop's stacked arrays in and out, and runs a loop's body less in parallel.
    unroll = target.platform == "cpu" and not target.remat

    def body(x: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
        return apply(layer, x), None

    step = jax.checkpoint(body, prevent_cse=False) if target.remat else body
    return jax.lax.scan(step, x, layers, unroll=unroll)[0]
