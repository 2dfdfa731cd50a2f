"""Meshwright's own operations inside `parallelize`, against plain formulas on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import meshwright as mw
from meshwright.planner.compiled.work import count_work
from tests.trainer.planner.programs import abstract, assert_close, layer, normal, on_slow_chips


def ours(table, mixer, tokens, segments):
    table = mw.Weight(table, axes=("vocab", "embed"))
    query = jnp.tensordot(mw.embed(tokens, table), mixer, 1)
    mixed = mw.attend(query, query[:, :, ::2], jnp.sin(query[:, :, 1::2]), segments)
    x = jnp.einsum("bshd,ehd->bse", mixed, mixer)
    return mw.cross_entropy(x, table, jnp.roll(tokens, -1, 1), jnp.ones(tokens.shape))


def plain(table, mixer, tokens, segments):
    query = jnp.tensordot(table[tokens], mixer, 1)
    mask = segments[:, None, :, None] == segments[:, None, None, :]
    key, value = query[:, :, ::2], jnp.sin(query[:, :, 1::2])
    mixed = jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)
    chances = jax.nn.log_softmax(jnp.einsum("bshd,ehd->bse", mixed, mixer) @ table.T)
    return -jnp.take_along_axis(chances, jnp.roll(tokens, -1, 1)[..., None], -1).sum()


def inputs(rows, length, vocab):
    tokens = np.random.default_rng(0).integers(0, vocab, (rows, length), np.int32)
    segments = np.tile(np.arange(length, dtype=np.int32) // 5, (rows, 1))
    return normal(vocab, 16), normal(16, 16, 4, seed=1), tokens, segments


def with_gradients(loss):
    return jax.value_and_grad(loss, argnums=(0, 1))


@pytest.mark.parametrize(
    ("rows", "vocab"),
    [pytest.param(32, 16, marks=pytest.mark.slow), (1, 512)],
    ids=["by rows", "by heads and vocabulary"],
)
def test_embedding_attention_and_the_loss_are_split_and_give_the_plain_gradients(rows, vocab):
    arguments, fast = inputs(rows, 7, vocab), on_slow_chips(with_gradients(ours))

    assert_close(fast(*arguments), jax.jit(with_gradients(plain))(*arguments))
    plan = fast.plan(*arguments)
    assert plan.replicated == ()
    assert not any(each.source.startswith("kernel.py") for each in plan.collectives)
    assert plan.seconds < plan.unsplit_seconds / 2
    assert plan.layouts["argument 3" if rows > 1 else "argument 0"][0]


@pytest.mark.slow
def test_they_can_be_differentiated_from_outside():
    arguments = inputs(8, 7, 64)
    got = jax.jit(with_gradients(on_slow_chips(ours)))(*arguments)
    assert_close(got, jax.jit(with_gradients(plain))(*arguments))


def v5e():
    return topologies.get_topology_desc(platform="tpu", topology_name="v5e:2x4").devices


@pytest.mark.libtpu
@pytest.mark.slow
@pytest.mark.xdist_group("libtpu")
def test_on_a_tpu_each_device_runs_splash_attention_on_its_own_rows():
    heads, segments = abstract(8, 512, 2, 128), jax.ShapeDtypeStruct((8, 512), jnp.int32)

    work = count_work(mw.parallelize(mw.attend, devices=v5e()).lower(heads, heads, heads, segments).compile())

    # Two products, of which the causal mask leaves half.
    assert work.flops == 2 * 2 * 512**2 * 128
    assert work.collective_bytes == 0


@pytest.mark.libtpu
@pytest.mark.xdist_group("libtpu")
def test_the_tpu_compiler_does_the_work_and_sends_the_bytes_that_the_plan_says():
    def loss(w, xs):
        return jnp.square(jax.lax.scan(lambda h, x: (layer(h + x, w), None), xs[0], xs)[0]).sum()

    fast, arguments = (
        mw.parallelize(jax.grad(loss), devices=v5e()),
        (abstract(128, 128), abstract(50, 8192, 128)),
    )

    work = count_work(fast.lower(*arguments).compile())

    assert work.flops == 50 * 3 * 2 * 1024 * 128**2
    assert work.collective_bytes == fast.plan(*arguments).collective_bytes == 2 * 7 / 8 * 128**2 * 4
    assert work.unknown_loops == ()
