"""What one step computes. Nothing here depends on the mesh but where values lie."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshwright.data import Batch
from meshwright.sharding import Layout, shardings_for
from meshwright.spec import JobSpec
from meshwright.training.optimizer import learning_rate, make_optimizer
from meshwright.training.state import TrainState


class Outcome(NamedTuple):
    """The same on every host."""

    loss: Any
    gradient_norm: Any
    """Before clipping."""
    learning_rate: Any
    requests: Any
    """Each request that any host made."""


def train_step(
    spec: JobSpec, layout: Layout, state: TrainState, batch: Batch, requests: jax.Array
) -> tuple[TrainState, Outcome]:
    """`requests` is `[devices, kinds]` of bool."""
    shardings = shardings_for(state.parameters, layout)

    def loss_and_gradients(part: Batch) -> tuple[jax.Array, Any]:
        loss, gradients = jax.value_and_grad(lambda model: model.loss(part))(state.parameters)
        return loss, jax.lax.with_sharding_constraint(gradients, shardings)

    sums = _sum_over_microbatches(loss_and_gradients, batch, spec.microbatches, layout)
    per_token = 1 / jnp.maximum(batch.weights.sum(), 1)
    loss, gradients = jax.tree.map(lambda total: total * per_token, sums)
    updates, optimizer = make_optimizer(spec).update(gradients, state.optimizer, state.parameters)
    state = TrainState(state.step + 1, optax.apply_updates(state.parameters, updates), optimizer)
    return state, Outcome(
        loss, optax.tree.norm(gradients), learning_rate(spec, state.step), requests.any(axis=0)
    )


def evaluation_step(
    spec: JobSpec, layout: Layout, parameters: Any, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """The sum of the losses, and the number of tokens in it."""
    return _sum_over_microbatches(parameters.loss, batch, spec.microbatches, layout), batch.weights.sum()


def _sum_over_microbatches(function: Callable[[Batch], Any], batch: Batch, count: int, layout: Layout) -> Any:
    if count == 1:
        return function(batch)

    def split(x: jax.Array) -> jax.Array:
        # Every microbatch takes some of each device's rows, so no row moves.
        parts = x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1)
        return layout.constrain(parts, (None, "batch") + (None,) * (x.ndim - 1))

    parts = jax.tree.map(split, batch)
    traced = jax.jit(function)
    zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(jax.tree.map(lambda x: x[0], parts)))
    return jax.lax.scan(lambda total, part: (jax.tree.map(jnp.add, total, traced(part)), None), zeros, parts)[
        0
    ]
