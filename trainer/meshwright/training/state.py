"""The train state, and the names that its arrays have in a checkpoint."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_OPTAX_FIELDS = {"mu": "first_moment", "nu": "second_moment"}


class TrainState(NamedTuple):
    step: jax.Array
    """How many steps are done."""
    parameters: Any
    optimizer: Any


def to_named(state: TrainState) -> dict[str, Any]:
    """A flat map whose names, like `optimizer.first_moment.layers.mlp.up`, owe nothing to Flax or Optax."""
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        named.setdefault(_name(path), leaf)
    return named


def from_named(named: dict[str, jax.Array], like: TrainState) -> TrainState:
    # A step donates its state, so each use of the one stored `step` needs a buffer of its own.
    return jax.tree.map_with_path(
        lambda path, _: jnp.copy(named["step"]) if _name(path) == "step" else named[_name(path)], like
    )


def _name(path: tuple[Any, ...]) -> str:
    keys = [key for key in path if not isinstance(key, jax.tree_util.SequenceKey)]
    section, *parts = jax.tree_util.keystr(tuple(keys), simple=True, separator=".").split(".")
    if section == "step" or (section == "optimizer" and parts[-1] == "count"):
        return "step"  # Each of Optax's counters equals the step.
    if section == "optimizer":
        parts[0] = _OPTAX_FIELDS[parts[0]]
    return ".".join([section, *parts[:-1]])  # The last part is Flax's box around the array.
