import contextlib
import math

import jax
import numpy as np
import pytest

import meshwright as mw
from meshwright import ops
from meshwright.ops.loss import chunks
from meshwright.planner.compiled.work import count_work
from meshwright.sharding import Layout
from tests.trainer.training.hlo import shapes

FROZEN, TRAINED = (0,), (0, 1)


def target_of(platform, sizes, vocabulary_axes=()):
    layout = Layout.of(mw.make_mesh(**sizes, devices=jax.devices()[: math.prod(sizes.values())]))
    return ops.Target(layout, platform, vocabulary_axes=vocabulary_axes, token_axes=layout.token_axes)


def arrays(rows, length, vocab):
    random = np.random.default_rng(0)
    x, table = random.normal(size=(rows, length, 8)), random.normal(size=(vocab, 8))
    targets, cotangent = random.integers(vocab, size=(rows, length)), random.normal(size=(rows, length))
    return x.astype("f4"), table.astype("f4"), targets, cotangent.astype("f4"), random.random(targets.shape)


def by_numpy(x, table, targets, cotangent, mask):
    logits = x.astype("f8") @ table.T / 0.7
    logarithms = logits - np.log(np.exp(logits).sum(axis=2, keepdims=True))
    is_target = targets[..., None] == np.arange(len(table))
    of_logits = (is_target - np.exp(logarithms)) * (mask * cotangent / 0.7)[..., None]
    picked = logarithms[is_target].reshape(mask.shape) * mask
    return picked, of_logits @ table, np.tensordot(of_logits, x, ((0, 1), (0, 1)))


def with_gradients(context, gradients):
    def total(x, table, targets, cotangent, mask):
        with context():
            found = mw.log_probabilities(x, mw.Weight(table, axes=("vocab", "embed")), targets, mask, 0.7)
        return (found * cotangent).sum(), found

    def run(*arrays):
        found, values = (
            jax.grad(total, gradients, has_aux=True)(*arrays) if gradients else ((), total(*arrays)[1])
        )
        return values, *found

    return run


def assert_right(found, *arrays):
    for actual, wanted in zip(found, by_numpy(*arrays), strict=False):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("platform", "sizes", "traded", "gradients", "products"),
    [
        ("cpu", {"data": 1}, (), (), 1),
        ("tpu", {"context": 2, "fsdp": 2, "tensor": 2}, (), TRAINED, 4),
        ("gpu", {"data": 2, "fsdp": 2, "tensor": 2}, ("fsdp",), FROZEN, 2),
        ("gpu", {"fsdp": 4}, ("fsdp",), TRAINED, 4),
    ],
)
def test_values_and_gradients_are_right_on_any_mesh_with_the_fewest_products(
    platform, sizes, traded, gradients, products, monkeypatch
):
    monkeypatch.setattr(chunks, "chunk_logits", lambda _, entries, *rest: 16 * entries)
    *given, chance = arrays(4, 32, 250)
    run = with_gradients(target_of(platform, sizes, traded).active, gradients)
    compiled = jax.jit(run).lower(*given, chance < 1).compile()

    for mask in (chance < 1, chance < 0.4, chance == chance[2, 9], chance < 0):
        assert_right(compiled(*given, mask), *given, mask)
    flops = products * 2 * chance.size * 250 * 8 / math.prod(sizes.values())
    assert count_work(compiled).flops == pytest.approx(flops, rel=0.03)


def test_a_cpu_scores_at_most_half_a_chunk_of_masked_tokens_and_never_holds_all_the_logits():
    x, table, targets, cotangent, _ = given = arrays(1, 501, 17_000)
    run = with_gradients(contextlib.nullcontext, FROZEN)
    compiled, places = jax.jit(run).lower(*given[:4], targets > 0).compile(), np.arange(501)[None]

    assert max(map(math.prod, shapes(compiled.as_text()))) == 251 * 17_000
    for count, scored in ((125, 125), (126, 251), (252, 376)):
        # A token that was scored would have a gradient of NaN.
        poisoned = np.where(places[..., None] >= scored, np.nan, x)
        found = compiled(poisoned, table, targets, cotangent, places < count)
        assert_right(found, x, table, targets, cotangent, places < count)


@pytest.mark.parametrize("gradients", [FROZEN, TRAINED])
def test_the_planner_splits_the_vocabulary(gradients):
    *given, chance = arrays(2, 3, 2002)
    fast = mw.parallelize(
        with_gradients(contextlib.nullcontext, gradients),
        mesh=mw.make_mesh(data=4, tensor=2),
        hardware="benchmarks/random_programs/slow_chip.yaml",
    )

    assert_right(fast(*given, chance < 0.7), *given, chance < 0.7)
    assert fast.plan(*given, chance < 0.7).layouts["argument 1"][0]


def test_without_a_mask_every_token_is_scored_in_the_shape_of_the_targets():
    x, table, targets, cotangent, chance = arrays(1, 6, 11)
    weight = mw.Weight(table, axes=("vocab", "embed"))

    found = jax.jit(lambda x: mw.log_probabilities(x, weight, targets[0], temperature=0.7))(x[0])

    np.testing.assert_allclose(found, by_numpy(x, table, targets, cotangent, chance < 1)[0][0], rtol=1e-5)
    with pytest.raises(ValueError, match="It must be above 0"):
        mw.log_probabilities(x, weight, targets, temperature=0)
