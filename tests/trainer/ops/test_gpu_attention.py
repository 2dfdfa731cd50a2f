"""The GPU kernels on a CPU, with a plain implementation in place of cuDNN's two calls."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractMesh

import meshwright as mw
from meshwright.ops import Target
from meshwright.ops.attention import AttentionKernel, cudnn, declaration, packed, tiled, xla
from meshwright.ops.kernel import choose
from meshwright.ops.loss import LossKernel, chunks
from meshwright.ops.verification import KernelRefusedError, verify
from meshwright.sharding import Layout, make_mesh
from tests.trainer.ops.attention_by_hand import assert_attends, by_hand, row_of
from tests.trainer.ops.plain_cudnn import FAULTS, needs_packed_offsets, plain_cudnn
from tests.trainer.training.hlo import shapes

KERNELS = {
    "packed": packed.attend,
    "packed in two slots": functools.partial(packed.attend, slots=2),
    "cudnn tiles": functools.partial(tiled.attend, tiled.BY_CUDNN._replace(longest_side=64)),
    "xla tiles": functools.partial(tiled.attend, tiled.BY_XLA._replace(longest_side=64)),
}


def gpu(compute_capability, **more):
    return Target(
        Layout.of(AbstractMesh((1,), ("fsdp",))), "gpu", compute_capability=compute_capability, **more
    )


documents = st.lists(st.sampled_from([1, 1, 2, 3, 15, 16, 17, 40, 64, 100]), max_size=60)
rows = st.tuples(documents, st.sampled_from([0, 0, 1, 30, 1000]))


@needs_packed_offsets
@pytest.mark.parametrize(
    ("kernel", "length", "kv_heads", "window"),
    [
        ("packed", 160, 2, None),
        ("packed", 160, 4, 7),
        pytest.param("packed", 131, 1, 50, marks=pytest.mark.slow),
        pytest.param("packed in two slots", 160, 2, 90, marks=pytest.mark.slow),
        pytest.param("cudnn tiles", 160, 2, None, marks=pytest.mark.slow),
        ("cudnn tiles", 131, 4, 70),
        ("xla tiles", 160, 1, None),
        pytest.param("xla tiles", 131, 2, 1, marks=pytest.mark.slow),
    ],
)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(first=rows, second=rows)
@example(first=([], 0), second=([], 0)).via("one document")
@example(first=([1] * 160, 0), second=([], 0)).via("one token a document")
@example(first=([], 1000), second=([5], 30)).via("only padding, and some")
@example(first=([1] * 7, 0), second=([1] * 8, 0)).via("as many documents as slots, and one more")
def test_no_document_is_lost_or_merged(kernel, length, kv_heads, window, first, second):
    segment_ids = np.stack([row_of(*row, length) for row in (first, second)])
    with plain_cudnn():
        dtype = jnp.float32 if kernel == "xla tiles" else jnp.bfloat16
        assert_attends(KERNELS[kernel], segment_ids, window, kv_heads=kv_heads, dtype=dtype)


@needs_packed_offsets
@pytest.mark.parametrize(
    "kernel", [KERNELS["packed"], KERNELS["xla tiles"], xla.attend], ids=["packed", "tiles", "cpu"]
)
def test_an_id_that_comes_back_starts_a_new_document_on_every_chip(kernel):
    with plain_cudnn():
        assert_attends(kernel, np.tile(np.arange(160, dtype=np.int32) // 10 % 2, (2, 1)))


@pytest.mark.parametrize(
    ("capability", "width", "dtype", "name", "why"),
    [
        (9.0, 256, "bfloat16", "cudnn-packed", None),
        (10.0, 128, "bfloat16", "cudnn-packed", None),
        (10.0, 256, "bfloat16", "cudnn-packed", None),
        (9.0, 96, "bfloat16", "cudnn-packed", None),
        (8.0, 96, "bfloat16", "cudnn-tiled", "needs Hopper"),
        (10.0, 192, "bfloat16", "xla-tiled", "at most 128 wide"),
        (9.0, 60, "bfloat16", "xla-tiled", "a multiple of 8"),
        (9.0, 64, "float32", "xla-tiled", "training.precision: bf16"),
        (8.0, 128, "bfloat16", "cudnn-tiled", "needs Hopper"),
        (8.9, 256, "bfloat16", "xla-tiled", "at most 128 wide"),
        (7.5, 64, "bfloat16", "xla-tiled", "needs Ampere"),
    ],
)
def test_each_gpu_gets_a_kernel_that_it_can_run_and_the_reason(
    monkeypatch, capability, width, dtype, name, why
):
    monkeypatch.setattr(jax, "__version_info__", cudnn.OLDEST_JAX)
    kernel, reason = choose(gpu(capability), AttentionKernel(1024, 8, 2, width, dtype, None))

    assert kernel.name == name
    assert why in reason if why else reason is None


def test_a_jax_with_the_faults_gets_no_cudnn(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    kernel, reason = choose(gpu(9.0), AttentionKernel(1024, 8, 2, 64, "bfloat16", None))
    assert (kernel, reason) == (declaration.XLA_TILED, "cuDNN needs JAX 0.11.2 or newer")


@needs_packed_offsets
@pytest.mark.parametrize("capability", [7.5, 8.0, 9.0])
def test_memory_is_linear_in_the_length(capability):
    def largest_array(length):
        def total(query, key, segment_ids):
            return mw.attend(query, key, key, segment_ids).sum()

        query, key = (jax.ShapeDtypeStruct((1, length, heads, 8), jnp.bfloat16) for heads in (4, 2))
        with cudnn.described_gpu(capability), cudnn.stand_in(), gpu(capability).active():
            traced = jax.jit(jax.grad(total, (0, 1))).trace(
                query, key, jax.ShapeDtypeStruct((1, length), jnp.int32)
            )
            text = traced.lower(lowering_platforms=("cuda",)).as_text(dialect="hlo")
        return max(map(math.prod, shapes(text)))

    assert largest_array(2**17) <= 2 * largest_array(2**16) < 2**32 / 8


@needs_packed_offsets
@pytest.mark.slow
def test_parallelize_splits_the_packed_kernel_and_its_gradient():
    random = np.random.default_rng(0)
    query, key, value = (random.normal(size=(4, 64, heads, 8)).astype(jnp.bfloat16) for heads in (4, 2, 2))
    segment_ids = np.stack([row_of([size] * 64, 0, 64) for size in (1, 5, 20, 64)])

    def total(*arrays):
        with gpu(9.0).active():
            return mw.attend(*arrays, segment_ids).astype("f4").sum()

    with plain_cudnn():
        fast = mw.parallelize(
            jax.grad(total, (0, 1, 2)),
            mesh=make_mesh(data=2, tensor=2),
            hardware="benchmarks/random_programs/slow_chip.yaml",
        )
        assert fast.plan(query, key, value).is_split
        gradients = fast(query, key, value)
    expected = by_hand(
        *(x.astype(float) for x in (query, key, value, np.ones_like(query))), segment_ids, None
    )
    for actual, wanted in zip(gradients, expected[1:], strict=True):
        np.testing.assert_allclose(np.float32(actual), wanted, rtol=0.02, atol=0.04)


@needs_packed_offsets
@pytest.mark.parametrize(
    "fault",
    [None, *(pytest.param(x, marks=() if x == "merges documents" else pytest.mark.slow) for x in FAULTS)],
)
def test_the_check_passes_a_right_kernel_and_no_wrong_one(fault):
    with plain_cudnn(fault=fault):
        verdict = verify(AttentionKernel(128, 2, 1, 16, "bfloat16", 70), gpu(9.0), jax.devices()[0])
    assert verdict.ok == (fault is None), verdict


@needs_packed_offsets
@pytest.mark.parametrize(
    ("capability", "width", "name"),
    [
        pytest.param(9.0, 256, "cudnn-packed", marks=pytest.mark.slow),
        (8.0, 96, "cudnn-tiled"),
        (8.0, 256, "xla-tiled"),
    ],
)
def test_the_check_passes_wide_and_odd_heads(capability, width, name):
    with plain_cudnn(capability):
        verdict = verify(AttentionKernel(64, 2, 1, width, "bfloat16", 20), gpu(capability), jax.devices()[0])
    assert verdict.ok, verdict
    assert verdict.name == f"attention {name}, 2/1 heads of {width}, bfloat16, with a window"


@needs_packed_offsets
def test_the_check_runs_the_jobs_implementation_though_its_shorter_rows_would_get_another(monkeypatch):
    def forward(*_):
        raise NotImplementedError

    tiles = functools.partial(tiled.attend, tiled.BY_CUDNN._replace(forward=forward))
    monkeypatch.setattr(
        declaration, "CUDNN_TILED", dataclasses.replace(declaration.CUDNN_TILED, function=tiles)
    )
    too_long_to_pack = AttentionKernel(2**27, 2, 1, 8, "bfloat16", None)
    with plain_cudnn(), pytest.raises(KernelRefusedError) as refusal:
        verify(too_long_to_pack, gpu(9.0), jax.devices()[0])
    assert refusal.value.key == ("cudnn-tiled", 8)


def test_the_check_fails_a_loss_that_is_one_percent_off(monkeypatch):
    right, sizes = chunks._chunk_loss, LossKernel(16, "bfloat16", z_loss=0.1)
    assert verify(sizes, gpu(9.0), jax.devices()[0]).ok
    monkeypatch.setattr(chunks, "_chunk_loss", lambda *given: (1.01 * right(*given)[0], right(*given)[1]))
    assert "in the result" in (verdict := verify(sizes, gpu(9.0), jax.devices()[0])).detail
    assert not verdict.ok


@needs_packed_offsets
@pytest.mark.parametrize("capability", [9.0, pytest.param(8.0, marks=pytest.mark.slow)])
def test_a_task_may_map_over_rows_and_give_wider_queries_and_one_row_of_ids(capability):
    def by_row(query, key, value, segment_ids, window):
        with gpu(capability).active():
            one_row = jax.vmap(lambda *arrays: mw.attend(*(x[None] for x in arrays))[0])
            mixed = one_row(query.astype("f4"), key.astype("f4"), value, segment_ids)
            jax.eval_shape(mw.attend, query, key, value, segment_ids[:1])
        return mixed

    with plain_cudnn(capability):
        assert_attends(by_row, np.stack([row_of([size] * 64, 0, 64) for size in (3, 40)]))


@needs_packed_offsets
@pytest.mark.slow
def test_queries_too_large_for_32_bit_offsets_go_in_parts(monkeypatch):
    sizes, forward = [], cudnn.forward
    monkeypatch.setattr(packed, "MOST_ELEMENTS", 32 * 4 * 8)
    monkeypatch.setattr(
        cudnn, "forward", lambda arrays, visible: sizes.append(arrays[0].size) or forward(arrays, visible)
    )
    with plain_cudnn():
        assert_attends(
            functools.partial(packed.attend), np.stack([row_of([size] * 3, 0, 32) for size in (3, 9)])
        )
    assert set(sizes) == {32 * 2 * 8}
