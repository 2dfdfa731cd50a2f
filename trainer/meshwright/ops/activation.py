"""The elementwise function between an MLP's products."""

from collections.abc import Callable

import jax

from meshwright.ops.target import active_target


def activate(function: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    """XLA's CPU backend would write out each term of the derivative. They are quicker to compute again."""
    target = active_target()
    if (target.platform, target.remat) == ("cpu", "none"):
        function = jax.checkpoint(function)
    return function(*inputs)
