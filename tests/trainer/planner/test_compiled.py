"""Counting a compiled program's work, against hand calculations."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from benchmarks.compiled_step.memory_traffic import moved_bytes
from meshwright.planner.compiled.work import count_text, count_work
from tests.trainer.planner.programs import abstract

SQUARE, PRODUCT = abstract(16, 16), 2 * 16**3


def work_of(function, *arguments):
    return count_work(jax.jit(function).lower(*arguments).compile())


def power(x, trips):
    return lax.fori_loop(0, trips, lambda _, x: x @ x, x)


def test_a_batched_product_counts_two_flops_a_term():
    assert work_of(jnp.matmul, abstract(3, 4, 5), abstract(3, 5, 6)).flops == 2 * 3 * 4 * 5 * 6


@pytest.mark.parametrize(("stride", "padding", "taps"), [(1, "VALID", 18), (1, "SAME", 22), (2, "VALID", 9)])
def test_a_convolution_counts_only_the_taps_that_lie_on_its_input(stride, padding, taps):
    convolve = functools.partial(lax.conv, window_strides=[stride], padding=padding)
    assert work_of(convolve, abstract(2, 4, 8), abstract(5, 4, 3)).flops == 2 * 2 * 4 * 5 * taps


def test_nested_loops_count_their_trips_times_over():
    work = work_of(lambda x: lax.fori_loop(0, 3, lambda _, x: power(x, 7) @ x, x), SQUARE)
    assert (work.flops, work.unknown_loops) == (3 * 8 * PRODUCT, ())


def test_a_loop_of_unknown_length_counts_once_and_is_named():
    work = work_of(power, SQUARE, 4)
    assert (work.flops, len(work.unknown_loops)) == (PRODUCT, 1)


def test_a_conditional_counts_its_dearest_branch():
    branches = [functools.partial(power, trips=trips) for trips in (2, 9, 4)]
    assert work_of(lambda i, x: lax.switch(i, branches, x), 0, SQUARE).flops == 9 * PRODUCT


@pytest.mark.parametrize(
    ("collective", "sent"),
    [
        (lambda x: lax.psum(x, "b"), {"all-reduce": 1536}),
        (lambda x: lax.psum(x, ("a", "b")), {"all-reduce": 1792}),
        (lambda x: lax.all_gather(x, "b"), {"all-gather": 3072}),
        (lambda x: lax.psum_scatter(x, "a", tiled=True), {"reduce-scatter": 512}),
        (lambda x: lax.all_to_all(x, "b", 0, 1, tiled=True), {"all-to-all": 768}),
        (lambda x: lax.ppermute(x, "a", [(0, 1), (1, 0)]), {"collective-permute": 1024}),
    ],
)
def test_a_collective_counts_what_a_device_sends_of_its_1024_bytes(collective, sent):
    mesh, rows = jax.make_mesh((2, 4), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2), P(("a", "b"))
    mapped = jax.shard_map(collective, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    assert work_of(mapped, abstract(128, 16)).by_kind == sent


def test_text_that_is_no_program_is_refused():
    with pytest.raises(ValueError, match="no ENTRY computation"):
        count_text("module @jit_f {}")


def test_bytes_moved_count_the_parts_that_are_touched_outside_products():
    def update_a_row(stack, index):
        return lax.dynamic_update_index_in_dim(stack, jnp.sin(stack[index - 1]), index, 0)

    def moved(jitted, *arguments):
        return count_text(jitted.lower(*arguments).compile().as_text(), moved_bytes).moved_bytes

    assert moved(jax.jit(lambda x: jnp.sin(x) + 1), SQUARE) == 2 * 1024
    assert moved(jax.jit(jnp.matmul), SQUARE, SQUARE) == 0
    assert 2 * 1024 <= moved(jax.jit(update_a_row, donate_argnums=0), abstract(1000, 256), 3) < 5 * 1024


@pytest.mark.parametrize(("order", "exposed"), [((0, 1, 2), 0), ((0, 2, 1), 1024), ((1, 0, 2), 1024)])
def test_a_collective_is_exposed_unless_a_product_runs_between_its_start_and_its_end(order, exposed):
    lines = [
        "%start = (f32[16,16], f32[32,16]) all-gather-start(%x), replica_groups={{0,1}}",
        "%product = f32[16,16] dot(%x, %x), lhs_contracting_dims={1}",
        "ROOT %done = f32[32,16] all-gather-done(%start)",
    ]
    body = ["%x = f32[16,16] parameter(0)", *(lines[index] for index in order)]
    assert count_text("ENTRY %main () -> f32[] {\n  " + "\n  ".join(body) + "\n}").exposed_bytes == exposed
