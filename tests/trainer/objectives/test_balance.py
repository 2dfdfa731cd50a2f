"""Balancing the experts' loads, against NumPy."""

import jax
import numpy as np
import pytest

from meshwright import ops
from meshwright.families import Experts
from meshwright.layers import Context
from meshwright.layers.experts import ExpertsLayer
from meshwright.layers.initializers import initial_arrays
from meshwright.objectives import balance, load_task
from meshwright.sharding import Layout, make_mesh
from meshwright.task.definition import Loss
from tests.trainer.jobs import tiny_job


def architecture_with(**experts):
    return tiny_job({"model.experts": {"count": 4, "active": 2, **experts}}).model.architecture()


def test_the_auxiliary_loss_is_pooled_over_the_layers_and_the_same_in_microbatches():
    random, architecture = np.random.default_rng(0), architecture_with(balance_weight=0.5)
    probabilities = random.dirichlet(np.ones(4), (2, 6, 10))  # Layers, rows and tokens.
    is_chosen = probabilities >= np.sort(probabilities)[..., -2:-1]
    sums, counts = (
        {"loads": is_chosen.sum(axis=2), "probabilities": probabilities.sum(axis=2)},
        np.arange(6.0),
    )

    def of_rows(rows, whole=None):
        own = {"layers.experts": {name: x[:, rows] for name, x in sums.items()}}
        return balance.balanced(architecture, Loss(0.0, counts[rows].sum()), own, counts[rows], whole)

    whole = of_rows(slice(6))
    expected = 4 * is_chosen.mean(axis=(0, 1, 2)) @ probabilities.mean(axis=(0, 1, 2))
    assert whole.metrics["balance_loss"] / whole.count == pytest.approx(expected)
    assert whole.total / whole.count == pytest.approx(0.5 * expected)
    assert sum(of_rows(rows, whole.tallies).total for rows in (slice(2), slice(2, 6))) == pytest.approx(
        whole.total
    )


def test_a_bias_moves_against_its_experts_load_and_stays_at_the_mean():
    loads, key = np.array([[5, 3, 3, 1], [2, 2, 2, 3]]), "parameters.layers.experts.router_bias"
    state, tallies = {key: np.ones((2, 4))}, {"loads": {"layers.experts": loads}}

    moved = balance.moved_biases(architecture_with(balance="bias", balance_weight=0.25), state, tallies)

    np.testing.assert_array_equal(moved[key], 1 + 0.25 * np.sign(loads.mean(axis=1, keepdims=True) - loads))


def test_the_optimizer_leaves_the_bias_alone():
    task = load_task(tiny_job({"model.experts.balance": "bias"}))

    assert task.trainable("layers/experts/router")
    assert not task.trainable("layers/experts/router_bias")


def test_padding_is_not_routed_or_counted_and_the_router_stays_in_f32():
    part, random = Experts(count=4, active=2, width=8), np.random.default_rng(0)
    weights = {each.name: initial_arrays(each, (each,), 0)[each.name] for each in part.parameters(16)}
    x, ids = (
        random.standard_normal((2, 5, 16)).astype(jax.numpy.bfloat16),
        np.array([[1, 1, 2, 0, 0], [1] * 5]),
    )

    @jax.jit
    def run(layer):
        with ops.Target(Layout.of(make_mesh(1)), "cpu", jax.numpy.bfloat16).active():
            return layer(x, context := Context(ids, ids, {})), context.sums

    y, sums = run(ExpertsLayer(part, weights, 0))

    scores = np.exp(x.astype(np.float64) @ np.asarray(weights["router"][...], np.float64))
    scores *= (ids > 0)[..., None] / scores.sum(axis=2, keepdims=True)
    np.testing.assert_allclose(sums["probabilities"], scores.sum(axis=1), rtol=1e-6)
    np.testing.assert_array_equal(sums["loads"], (scores > np.sort(scores)[..., 1:2]).sum(axis=1))
    assert (np.asarray(y, np.float32).any(axis=2) == (ids > 0)).all()
