"""Evens out the experts' loads, by an auxiliary loss or by a bias. Both go by the whole batch's loads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from meshwright import ops
from meshwright.families import Architecture
from meshwright.layers.decoder import Sums
from meshwright.layers.experts import LOADS, PROBABILITIES
from meshwright.task.definition import Loss, TalliedLoss

_COUNT = "count"


def needs_loads_first(architecture: Architecture) -> bool:
    """The auxiliary loss is a product of two sums over the batch, so a microbatch cannot compute its part."""
    experts = architecture.config.experts
    return bool(experts and experts.balance == "loss" and experts.balance_weight)


def balanced(architecture: Architecture, loss: Loss, sums: Sums, counts: jax.Array, whole: Any) -> Loss:
    """`loss` with the layers' loads, and with the auxiliary loss if the model has one.

    `counts` has the parts of `loss.count`, by row. `whole` is the tallies of the whole batch, if these rows
    are only a microbatch.
    """
    if not (routers := {name: sums[name] for _, name in architecture.routers()}):
        return loss
    loads = {name: own[LOADS].swapaxes(0, 1) for name, own in routers.items()}
    tallies = {
        LOADS: {name: ops.sum_over_rows(x) for name, x in loads.items()},
        _COUNT: ops.sum_over_rows(counts),
    }
    if needs_loads_first(architecture):
        experts, whole = architecture.config.experts, whole or tallies
        assert experts is not None
        # As in transformers, both means are over the tokens of all layers together.
        pooled = sum(x.astype(jnp.float32).sum(axis=0) for x in whole[LOADS].values())
        tokens = jnp.maximum(jnp.sum(pooled) / experts.active, 1)
        probabilities = sum(own[PROBABILITIES].sum(axis=(0, 1)) for own in routers.values())
        # The step divides the total by the count.
        term = whole[_COUNT] * experts.count * jnp.sum(pooled / tokens * probabilities / tokens)
        metrics = {**loss.metrics, "balance_loss": term}
        loss = dataclasses.replace(loss, total=loss.total + experts.balance_weight * term, metrics=metrics)
    return TalliedLoss(**vars(loss), tallies=tallies)


def loads_by_layer(architecture: Architecture, tallies: Any) -> jax.Array:
    """`[layers, experts]`: the tokens that each expert got, in the order of `Architecture.routers`."""
    rows = {name: iter(loads) for name, loads in tallies[LOADS].items()}
    return jnp.stack([next(rows[name]) for _, name in architecture.routers()])


def moved_biases(architecture: Architecture, state: dict[str, Any], tallies: Any) -> dict[str, Any]:
    """DeepSeek's update: an expert's bias goes up if it got fewer tokens than the mean, and down if more."""
    experts, moved = architecture.config.experts, {}
    if experts and experts.balance == "bias" and not architecture.config.lora:
        for name, loads in tallies[LOADS].items():
            # In integers, so that a load that equals the mean does so on every mesh.
            mean, rest = jnp.divmod(loads.sum(axis=1, keepdims=True), experts.count)
            direction = jnp.where(loads > mean, -1, (loads < mean) | (rest > 0))
            key = f"parameters.{name}.router_bias"
            moved[key] = state[key] + experts.balance_weight * direction
    return moved
