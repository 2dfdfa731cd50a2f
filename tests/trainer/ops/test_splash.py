"""Splash's blocks, in Pallas's interpreter and as they are lowered for a TPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh

from meshwright.hardware import CHIPS
from meshwright.ops import Target, attend
from meshwright.ops.attention import AttentionKernel, splash
from meshwright.ops.attention.splash import Blocks, choose_blocks
from meshwright.ops.kernel import choose, noting_uses
from meshwright.ops.tpu import Tuning, tuning_of
from meshwright.sharding import Layout
from tests.trainer.ops.test_attention import assert_attends_within_documents

TPUS = [name for name, chip in CHIPS.items() if chip.platform == "tpu"]


def blocks_on(name, length, window=None, width=128, itemsize=2):
    return choose_blocks(tuning_of(CHIPS[name]), length, window, width, itemsize)


def target_on(name):
    return Target(Layout.of(AbstractMesh((1,), ("fsdp",))), "tpu", tuning=tuning_of(CHIPS[name]))


def kernel_on(name, sizes):
    return choose(target_on(name), sizes)[0]


def test_it_attends_within_documents_at_a_length_that_needs_padding():
    kernel = functools.partial(splash.attend, choose_blocks(Tuning(), 301, None, 64, 4), interpret=True)
    assert_attends_within_documents(kernel, length=301)


@pytest.mark.parametrize(
    ("blocks", "length", "window"),
    [
        (Blocks(256, 128, is_fused=True), 700, 130),
        pytest.param(Blocks(256, 256, is_fused=True), 513, None, marks=pytest.mark.slow),
        pytest.param(Blocks(256, 128), 515, 1, marks=pytest.mark.slow),
        pytest.param(Blocks(384, 128), 777, 386, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_padding_changes_no_value_and_no_gradient(blocks, length, window):
    random = np.random.default_rng(0)
    query, key, value, cotangent = (random.normal(size=(2, length, n, 64)).astype("f4") for n in (2, 1, 1, 2))
    # The second row ends in a document of one token, whose id is that of the kernel's own padding.
    ids = np.stack([np.digitize(np.arange(length), [1, 257]), np.arange(length) < length - 1]).astype("i4")

    def plain(*arrays):
        same = (ids[:, :, None] == ids[:, None])[:, None]
        reach = window and (window - 1, 0)
        return jax.nn.dot_product_attention(*arrays, mask=same, is_causal=True, local_window_size=reach)

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(function):
        result, backward = jax.vjp(function, query, key, value)
        return result, *backward(cotangent)

    actual = with_gradients(lambda *arrays: splash.attend(blocks, *arrays, ids, window, interpret=True))
    for found, expected in zip(actual, with_gradients(plain), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "length", "window", "expected"),
    [
        ("v4", 10_000, None, Blocks(512, 512)),
        ("v5p", 10_000, None, Blocks(2048, 1024)),
        ("v5e", 8192, None, Blocks(2048, 2048, is_fused=True)),
        ("v6e", 10_000, None, Blocks(2048, 2048, is_fused=True)),
        ("tpu7x", 10_000, None, Blocks(2048, 512, is_fused=True)),
        ("v6e", 2100, None, Blocks(768, 768, is_fused=True)),
        ("v6e", 8192, 1024, Blocks(512, 512)),
        ("v6e", 131_072, None, Blocks(2048, 2048)),
    ],
)
def test_blocks_follow_the_generation_the_length_and_the_window(name, length, window, expected):
    assert blocks_on(name, length, window) == expected


@pytest.mark.parametrize("name", TPUS)
def test_no_length_gets_narrow_blocks_or_much_padding(name):
    for length in range(1025, 40_000, 97):
        blocks = blocks_on(name, length)
        assert blocks.side >= 384
        assert blocks.side % blocks.part == blocks.part % 128 == 0
        assert length <= blocks.padded(length) < 4 / 3 * length


def test_wide_heads_and_the_users_own_limit_shrink_the_blocks(monkeypatch):
    assert blocks_on("v6e", 8192, width=512).part == 1024
    assert blocks_on("v4", 8192, width=512, itemsize=4).side == 256
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_scoped_vmem_limit_kib=16384")
    assert blocks_on("v6e", 8192) == Blocks(1024, 512, is_fused=True)


@pytest.mark.parametrize("window", [None, 1, 2, 256, 257, 258, 600])
def test_the_declared_flops_are_those_of_the_blocks_that_the_mask_touches(window):
    distance = np.arange(1024)[:, None] - np.arange(1024)
    visible = (distance >= 0) & (distance < (window or 1024))
    touched = visible.reshape(4, 256, 4, 256).any(axis=(1, 3)).sum()

    assert Blocks(256, 256).visited_share(1000, window) == pytest.approx(touched * 256**2 / 1000**2)


@pytest.mark.parametrize(
    ("name", "passes", "products"), [("v5p", {"dq", "dkv"}, 7), ("v6e", {"dkv"}, 5), ("tpu7x", {"dkv"}, 5)]
)
def test_the_lowered_backward_pass_is_the_one_that_is_declared(name, passes, products):
    sizes = AttentionKernel(10_000, 2, 1, 128, "bfloat16", None)
    kernel = kernel_on(name, sizes)
    arrays = [jax.ShapeDtypeStruct((3, 10_000, heads, 128), jnp.bfloat16) for heads in (2, 1, 1)]
    gradients = jax.jit(jax.grad(lambda *x: kernel.function(*x).sum(), argnums=(0, 1, 2)))
    traced = gradients.trace(*arrays, jax.ShapeDtypeStruct((3, 10_000), jnp.int32))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()

    assert set(re.findall(r'kernel_name = "splash_mha_([a-z]+)', text)) == {"fwd", *passes}
    assert 2 * kernel.backward == products
    if passes == {"dkv"}:
        assert "3x5x2x10240x128xbf16" in text
        assert kernel.backward_scratch(sizes, 3, 2) == 3 * 5 * 2 * 10240 * 128 * 2


@pytest.mark.parametrize("width", [96, 256])
def test_each_window_in_one_step_gets_its_own_blocks_and_is_noted_once(width):
    def total(x, ids):
        for window in (1024, 1024, None):
            x = attend(x, x, x, ids, window)
        return x.sum()

    arrays = (
        jax.ShapeDtypeStruct((1, 8192, 1, width), jnp.bfloat16),
        jax.ShapeDtypeStruct((1, 8192), jnp.int32),
    )
    with target_on("v6e").active(), noting_uses() as uses:
        jax.eval_shape(jax.grad(total), *arrays)

    assert uses == [AttentionKernel(8192, 1, 1, width, "bfloat16", window) for window in (1024, None)]
    assert [kernel_on("v6e", each).function.args[0].side for each in uses] == [512, 2048]
