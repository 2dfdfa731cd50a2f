"""Running a stack of like layers, and choosing what its backward pass keeps."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshwright.ops.names import ATTENDED
from meshwright.ops.target import active_target
from meshwright.ops.weights import with_gradient_of

Layer = TypeVar("Layer")

_INPUT = "block_input"
_ATTENTION = ("query", "key", "value", "output")
# A block's input is always kept. The other names are those of its projections' results.
_POLICIES: dict[str, Any] = {
    # For GPUs, on which norms and activations take less time to compute again than to store and load.
    "none": jax.checkpoint_policies.save_only_these_names(*_ATTENTION, "gate", "up", ATTENDED),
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

    arrays, structure = jax.tree.flatten(layers)
    # A matrix's gradient is a bf16 sum, so a stack of them in f32 would hold nothing more. It goes to a bf16
    # copy of the stack, which nothing reads and so is never made.
    copies = [x.astype(jnp.bfloat16) if target.stacks_in_bf16 and x.ndim > 2 else None for x in arrays]
    arrays = [x if copy is None else jax.lax.stop_gradient(x) for x, copy in zip(arrays, copies, strict=True)]

    def body(x: jax.Array, layer: Any) -> tuple[jax.Array, None]:
        own = (
            array if copy is None else with_gradient_of(copy, array)
            for array, copy in zip(*layer, strict=True)
        )
        return apply(jax.tree.unflatten(structure, own), checkpoint_name(x, _INPUT)), None

    if target.remat != "none" or target.platform == "gpu":
        # To start the gather of a block's split input a trip early, the GPU compiler would run all that
        # leads to the block's second gather twice, attention included. A barrier on the input stops that.
        recomputed = jax.checkpoint(
            body, prevent_cse=(True, False) if target.sequence_axes else False, policy=_POLICIES[target.remat]
        )
        return jax.lax.scan(recomputed, x, (arrays, copies))[0]
    # XLA's CPU backend copies a loop's stacked arrays in and out, and runs a loop's body less in parallel.
    return jax.lax.scan(body, x, (arrays, copies), unroll=target.platform == "cpu")[0]
