import contextlib
import math

import jax
import numpy as np
import optax
import pytest

from meshwright import ops, parallelize
from meshwright.ops.loss import chunks
from meshwright.planner.compiled.work import count_work
from meshwright.sharding import Layout, Weight, make_mesh
from tests.trainer.training.hlo import shapes

VOCAB = 40_000


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 2, 2)])
def test_chunks_give_the_plain_loss_and_gradients_without_all_the_logits(sizes):
    random = np.random.default_rng(0)
    x, table = random.normal(size=(2, 331, 8)).astype("f4"), random.normal(size=(VOCAB, 8)).astype("f4")
    targets, weights = random.integers(VOCAB, size=(2, 331)), random.random((2, 331)).astype("f4")
    target = ops.Target(Layout.of(make_mesh(*sizes, devices=jax.devices()[: math.prod(sizes)])), "cpu")

    def chunked(x, table):
        with target.active():
            return 3 * ops.cross_entropy(x, Weight(table, axes=("vocab", "embed")), targets, weights)

    def plain(x, table):
        return 3 * (optax.softmax_cross_entropy_with_integer_labels(x @ table.T, targets) * weights).sum()

    compiled = jax.jit(jax.value_and_grad(chunked, (0, 1))).lower(x, table).compile()
    expected = jax.jit(jax.value_and_grad(plain, (0, 1)))(x, table)
    for actual, wanted in zip(jax.tree.leaves(compiled(x, table)), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)
    assert max(map(math.prod, shapes(compiled.as_text()))) < 0.6 * targets.size * VOCAB / math.prod(sizes)


@pytest.mark.parametrize(
    ("platform", "sizes", "gradients"),
    [("cpu", (1, 1, 1), (0,)), ("gpu", (2, 2, 2), (0, 1)), ("gpu", (1, 2, 1), (0,))],
)
def test_one_program_scores_only_the_trained_tokens_whether_all_one_or_none_are(
    platform, sizes, gradients, monkeypatch
):
    monkeypatch.setattr(chunks, "chunk_logits", lambda _, entries, *rest: 16 * entries)
    random = np.random.default_rng(0)
    x, table = random.normal(size=(4, 80, 8)).astype("f4"), random.normal(size=(256, 8)).astype("f4")
    targets, layout = (
        random.integers(256, size=(4, 80)),
        Layout.of(make_mesh(*sizes, devices=jax.devices()[: math.prod(sizes)])),
    )

    def ours(x, table, weights):
        with ops.Target(layout, platform).active():
            return ops.cross_entropy(x, Weight(table, axes=("vocab", "embed")), targets, weights)

    def plain(x, table, weights):
        return (optax.softmax_cross_entropy_with_integer_labels(x @ table.T, targets) * weights).sum()

    numbers = np.arange(320).reshape(4, 80)
    compiled = jax.jit(jax.value_and_grad(ours, gradients)).lower(x, table, numbers.astype("f4")).compile()
    expected = jax.jit(jax.value_and_grad(plain, gradients))
    for trained in (numbers >= 0, random.random((4, 80)) < 0.4, numbers == 207, numbers < 0):
        weights = (trained * random.normal(size=(4, 80))).astype("f4")
        # A token that was scored would make the loss NaN. Each row's first ones may fill the last chunk.
        # Where the vocabulary is split, every device scores as many chunks as the busiest.
        is_late = (~trained).cumsum(axis=1) > (64 if sizes[2] > 1 else 16)
        found = compiled(np.where((is_late & ~trained)[..., None], np.nan, x), table, weights)
        for actual, wanted in zip(*map(jax.tree.leaves, (found, expected(x, table, weights))), strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)
    tokens, products = 320 / math.prod(sizes), 1 + len(gradients)
    assert count_work(compiled).flops == pytest.approx(products * 2 * tokens * 256 * 8, rel=0.01)


def assert_has_z_loss(transform, context):
    random = np.random.default_rng(0)
    x, table = random.normal(size=(4, 3, 8)).astype("f4"), random.normal(size=(202, 8)).astype("f4")
    targets, weights = random.integers(202, size=(4, 3)), random.random((4, 3)).astype("f4")

    def ours(x, table):
        with context():
            return ops.cross_entropy(x, Weight(table, axes=("vocab", "embed")), targets, weights, z_loss=0.1)

    def plain(x, table):
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ table.T, targets)
        return (weights * (losses + 0.1 * jax.nn.logsumexp(x @ table.T, axis=2) ** 2)).sum()

    transformed = transform(jax.value_and_grad(ours, (0, 1)))
    actual, expected = transformed(x, table), jax.jit(jax.value_and_grad(plain, (0, 1)))(x, table)
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    return transformed, x, table


@pytest.mark.parametrize(
    ("platform", "sizes", "vocabulary_axes"),
    [
        ("cpu", (1, 1, 1), ()),
        ("tpu", (2, 2, 2), ()),
        ("gpu", (1, 4, 1), ("fsdp",)),
        ("gpu", (2, 2, 2), ("fsdp",)),
    ],
)
def test_z_loss_follows_its_formula_however_the_vocabulary_is_split(platform, sizes, vocabulary_axes):
    layout = Layout.of(make_mesh(*sizes, devices=jax.devices()[: math.prod(sizes)]))
    assert_has_z_loss(jax.jit, ops.Target(layout, platform, vocabulary_axes=vocabulary_axes).active)


def test_z_loss_follows_its_formula_where_the_planner_splits_the_vocabulary():
    def planned(function):
        mesh = make_mesh(data=4, tensor=2)
        return parallelize(function, mesh=mesh, hardware="benchmarks/random_programs/slow_chip.yaml")

    fast, x, table = assert_has_z_loss(planned, contextlib.nullcontext)
    assert fast.plan(x, table).layouts["argument 1"][0]


@pytest.mark.parametrize("tokens", [(6,), (2, 3, 2)])
def test_tokens_may_have_any_number_of_dimensions(tokens):
    random = np.random.default_rng(0)
    x, table = random.normal(size=(*tokens, 8)).astype("f4"), random.normal(size=(11, 8)).astype("f4")
    targets = random.integers(11, size=tokens)

    @parallelize
    def loss(x, table):
        return ops.cross_entropy(x, Weight(table, axes=("vocab", "embed")), targets, np.ones(tokens, "f4"))

    expected = optax.softmax_cross_entropy_with_integer_labels(x @ table.T, targets).sum()
    np.testing.assert_allclose(loss(x, table), expected, rtol=1e-5)
