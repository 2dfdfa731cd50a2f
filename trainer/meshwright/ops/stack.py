"""Running stacks of equal layers, and choosing what their backward pass keeps."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshwright.ops.remat_names import ATTENDED, BLOCK_INPUT, FEED_FORWARD, MIXER, ROUTES
from meshwright.ops.target import active_target
from meshwright.ops.weights import with_gradient_of

Layer = TypeVar("Layer")

# On a CPU, a few blocks run 5% sooner unrolled and compile as quickly. For more, a loop wins on both counts.
_MOST_UNROLLED = 8

# A block's input is always kept.
_POLICIES: dict[str, Any] = {
    # In a loop, norms and activations take less time to compute again than to store and load.
    "none": jax.checkpoint_policies.save_only_these_names(ROUTES, MIXER, FEED_FORWARD, ATTENDED),
    "projections": jax.checkpoint_policies.save_only_these_names(ROUTES, MIXER, FEED_FORWARD),
    "attention": jax.checkpoint_policies.save_only_these_names(ROUTES, MIXER),
    "attended": jax.checkpoint_policies.save_only_these_names(ROUTES, ATTENDED),
    "full": jax.checkpoint_policies.save_only_these_names(ROUTES),
    "offload": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[ROUTES],
        names_which_can_be_offloaded=[BLOCK_INPUT],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}


@jax.custom_vjp
def _finishing_gradients(inputs: Any) -> Any:
    """The identity. The backward pass goes on only when all of the cotangents are computed."""
    return inputs


_finishing_gradients.defvjp(lambda x: (x, None), lambda _, dx: (jax.lax.optimization_barrier(dx),))


def apply_stacks(
    apply: Callable[[Layer, jax.Array], tuple[jax.Array, Any]],
    stacks: Sequence[Layer],
    x: jax.Array,
    is_trained: Callable[[int, Any], bool],
) -> tuple[jax.Array, list[Any]]:
    """One scan, each trip of which applies the next layer of each stack.

    A stack is one layer whose arrays have a leading axis, of the same length in all. `is_trained` says by its
    stack's number and its path whether an array gets a gradient. `apply` returns the stream and further
    results. Those come back with a leading axis, in a list with an entry for each stack.
    """
    target = active_target()
    # A matrix's gradient is a bf16 sum, so a stack of them in f32 would hold nothing more. It goes to a bf16
    # copy of the stack, which nothing reads and so is never made.
    arrays = [
        [
            (jax.lax.stop_gradient(array), array.astype(jnp.bfloat16))
            if target.stacks_in_bf16 and array.ndim > 2
            else (array, None)
            for array in jax.tree.leaves(stack)
        ]
        for stack in stacks
    ]
    # A frozen weight's wide copy must be made again in the backward pass, and not kept for every layer.
    has_frozen_matrices = any(
        array.ndim > 2 and not is_trained(place, path)
        for place, stack in enumerate(stacks)
        for path, array in jax.tree.leaves_with_path(stack)
    )
    is_deep = len(stacks) * len(arrays[0][0][0]) > _MOST_UNROLLED
    is_unrolled = (target.platform, target.remat) == ("cpu", "none") and not (is_deep or has_frozen_matrices)
    is_recomputed = not is_unrolled and (
        (target.platform, target.remat) != ("tpu", "none") or has_frozen_matrices
    )
    # A barrier on a block's input keeps XLA from recomputing it early, or from merging that with the forward
    # pass. A loop with one block a trip does as much. But to start the gather of a split input a trip early,
    # the GPU compiler would run all that leads to the block's second gather twice, attention included.
    is_alone_in_loop = len(stacks) == 1 and len(arrays[0][0][0]) > 1
    barriers = False if is_alone_in_loop and not target.sequence_axes else (True, False)

    def trip(x: jax.Array, layers: list[Any]) -> tuple[jax.Array, list[Any]]:
        results = []
        for place, (stack, layer) in enumerate(zip(stacks, layers, strict=True)):

            def block(x: jax.Array, layer: Any, stack: Layer = stack) -> tuple[jax.Array, Any]:
                own = (array if copy is None else with_gradient_of(copy, array) for array, copy in layer)
                filled = jax.tree.unflatten(jax.tree.structure(stack), own)
                return apply(filled, checkpoint_name(x, BLOCK_INPUT))

            if len(stacks) > 1 and target.platform == "gpu":
                # Otherwise the compiler delays the weights' gradients, and holds every block's activations.
                paths = (path for path, _ in jax.tree.leaves_with_path(stack))
                trained = {n: layer[n] for n, path in enumerate(paths) if is_trained(place, path)}
                x, trained = _finishing_gradients((x, trained))
                layer = [trained.get(number, pair) for number, pair in enumerate(layer)]
            recomputed = jax.checkpoint(block, prevent_cse=barriers, policy=_POLICIES[target.remat])
            x, result = (recomputed if is_recomputed else block)(x, layer)
            results.append(result)
        return x, results

    return jax.lax.scan(trip, x, arrays, unroll=is_unrolled)
