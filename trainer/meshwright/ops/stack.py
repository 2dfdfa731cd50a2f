"""Running a stack of like layers, and choosing what its backward pass keeps."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from meshwright.ops.target import active_target

Layer = TypeVar("Layer")

_INPUT = "block_input"
_ATTENTION = ("query", "key", "value", "output")
# A block's input is always kept. The other names are those of its projections' results.
_POLICIES: dict[str, Any] = {
    "projections": jax.checkpoint_policies.save_only_these_names(*_ATTENTION, "gate", "up"),
    "attention": jax.checkpoint_policies.save_only_these_names(*_ATTENTION),
    "full": None,
    "offload": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[_INPUT],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}


def apply_stack(apply: Callable[[Layer, jax.Array], jax.Array], layers: Layer, x: jax.Array) -> jax.Array:
    """Applies each layer in turn. `layers` is one layer whose arrays are stacked along a leading axis."""
    target = active_target()

    def body(x: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
        return apply(layer, checkpoint_name(x, _INPUT)), None

    if target.remat != "none":
        return jax.lax.scan(
            jax.checkpoint(body, prevent_cse=False, policy=_POLICIES[target.remat]), x, layers
        )[0]
    # XLA's CPU backend copies a loop's stacked arrays in and out, and runs a loop's body less in parallel.
    return jax.lax.scan(body, x, layers, unroll=target.platform == "cpu")[0]
