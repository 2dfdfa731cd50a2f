"""What one step computes. The mesh decides only how the values are sharded."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshwright.ops.target import active_planning, active_target
from meshwright.sharding import Layout
from meshwright.sharding.guards import with_local_sums
from meshwright.training.gradients import LossAndGradients, Result, Sums
from meshwright.training.short_rows import on_short_rows
from meshwright.training.state import State


class Outcome(NamedTuple):
    """What a step reports. It is the same on every host."""

    loss: Any
    gradient_norm: Any
    """Before clipping."""
    learning_rate: Any
    requests: Any
    """Each request that any host made."""
    tokens: Any
    metrics: dict[str, Any]
    disagreements: Any = 0
    flops: Any = None
    """The batch's FLOPs, if the task declares them and the chip has a known peak."""
    expert_loads: Any = None
    """`[layers, experts]`: the tokens that each expert got, in the layers of `Traits.expert_layers`."""


def train_step(
    loss: LossAndGradients,
    microbatches: int,
    rule: optax.GradientTransformation | None,
    state: State,
    inputs: Any,
    rate: jax.Array,
    requests: jax.Array,
) -> tuple[State, Outcome]:
    """`rule` is for `StateLayout.update`. `requests` is `[devices, kinds]` of bool."""
    sums, changed = sum_over_microbatches(loss, microbatches, state, inputs)
    per_token = 1 / jnp.where(sums.tokens > 0, sums.tokens, 1)
    means: Sums = jax.tree.map(lambda x: (x * per_token).astype(x.dtype), sums._replace(tallies=None))
    norm = optax.tree.norm(means.gradients)
    outcome = Outcome(
        means.total, norm, rate, requests.any(axis=0), sums.tokens, means.metrics, sums.disagreements
    )
    update: Callable[..., State] = functools.partial(loss.states.update, rule=rule)
    traits = loss.states.task.traits
    if traits.expert_loads:
        outcome = outcome._replace(expert_loads=traits.expert_loads(sums.tallies))
    if traits.after_step:
        changed |= traits.after_step(state, sums.tallies)
    if not traits.places_arrays:  # Needless gathers would add to Muon's traffic.
        update = with_local_sums(update, loss.layout.mesh)
    return update(state, means.gradients) | changed, outcome


def row_keys(seed: jax.Array | int, step: jax.Array | int, rows: jax.Array) -> jax.Array:
    """A key for each row, which no mesh or microbatch changes. Evaluation counts as step 0."""
    # The model's starting weights come from the key whose first word is 0.
    key = jax.random.wrap_key_data(jnp.array([1, seed], jnp.uint32), impl="threefry2x32")
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, step), rows)


def sum_over_microbatches(loss: LossAndGradients, count: int, state: State, inputs: Any) -> Result:
    layout, states = loss.layout, loss.states

    def run(model: State, inputs: Any, *tallies: Any) -> Result:
        if not loss.states.task.traits.has_uneven_rows or active_planning():  # A plan is for full rows.
            return run_whole(model, inputs, *tallies)
        return on_short_rows(lambda inputs: run_whole(model, inputs, *tallies), inputs)

    def run_whole(model: State, inputs: Any, *tallies: Any) -> Result:
        inputs = jax.tree.map(lambda x: layout.constrain(x, ("batch",) + (None,) * (x.ndim - 1)), inputs)
        sums, changed = loss(model, (*inputs, *tallies))
        gradients = {name: layout.pin(x, states.specs[name]) for name, x in sums.gradients.items()}
        return sums._replace(gradients=gradients), changed

    model = {name: state[name] for name in states.names}
    if count == 1:
        return run(model, inputs)

    tallies = []
    if loss.is_training and loss.states.task.traits.needs_tallies_first and not loss.only_tallies:
        counting = dataclasses.replace(loss, only_tallies=True)
        tallies.append(sum_over_microbatches(counting, count, state, inputs)[0].tallies)

    def add(before: Result, part: Any) -> tuple[Result, None]:
        if active_target().platform == "gpu":
            # The compiler unrolls this loop once, and would hold two microbatches' activations at a time.
            before, part = jax.lax.optimization_barrier((before, part))
        sums, changed = traced(model | before[1], part, *tallies)
        return (jax.tree.map(jnp.add, before[0], sums), changed), None

    parts, traced = in_microbatches(layout, count, inputs), jax.jit(run)
    sums, changed = traced.eval_shape(model, jax.tree.map(lambda x: x[0], parts), *tallies)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), sums)
    return jax.lax.scan(add, (zeros, {name: model[name] for name in changed}), parts)[0]


def in_microbatches(layout: Layout, count: int, batch: Any) -> Any:
    """Gives each array a leading axis. Every microbatch takes some of each device's rows, so no row moves."""

    def split(x: jax.Array) -> jax.Array:
        parts = x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1)
        return layout.constrain(parts, (None, "batch") + (None,) * (x.ndim - 1))

    return jax.tree.map(split, batch)
