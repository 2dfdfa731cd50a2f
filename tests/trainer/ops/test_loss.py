import math

import jax
import numpy as np
import optax
import pytest

from meshwright import ops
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
