import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshwright.ops.attention import attend, cpu_tiles, xla
from meshwright.planner.compiled.work import count_work
from tests.trainer import reference


def assert_attends_within_documents(kernel, length, dtype=jnp.float32, tolerance=1e-5):
    """The result and its gradients are those of each document run alone."""
    random = np.random.default_rng(0)
    query, key, value, slope = (
        random.normal(size=(2, length, heads, 64)).astype("f4") for heads in (4, 2, 2, 4)
    )
    segment_ids = np.stack([np.digitize(np.arange(length), cuts) + 1 for cuts in ([1, 70], [length - 9])])

    def one_by_one(*arrays):
        return jnp.stack(
            [
                jnp.concatenate(
                    [reference.attention(*(x[row, at] for x in arrays)) for at in reference.spans(ids)]
                )
                for row, ids in enumerate(segment_ids)
            ]
        )

    def packed(*arrays):
        return kernel(*(x.astype(dtype) for x in arrays), jnp.int32(segment_ids)).astype(jnp.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(function):
        result, backward = jax.vjp(function, query, key, value)
        return result, *backward(slope)

    for actual, expected in zip(with_gradients(packed), with_gradients(one_by_one), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def test_xla_attends_within_documents():
    assert_attends_within_documents(xla.attend, length=301)


def test_a_cpu_attends_within_documents_in_long_rows():
    assert_attends_within_documents(attend, length=cpu_tiles.SHORT_ROW + 9)


@pytest.mark.parametrize("window", [None, 70])
def test_a_cpu_reads_no_tile_of_another_document(window):
    query, key, value = np.random.default_rng(0).normal(size=(3, 2, 600, 1, 16)).astype("f4")
    # The second row is one document, which must not make the first row's queries look further back.
    segment_ids = np.stack([np.arange(600) >= 270, np.ones(600)]).astype("i4")
    reach = window and (window - 1, 0)
    own = (x[:1, 270:] for x in (query, key, value))
    expected = jax.nn.dot_product_attention(*own, is_causal=True, local_window_size=reach)

    value[0, :240] = np.nan  # A masked score would still spread it.
    found = jax.jit(functools.partial(attend, window=window))(query, key, value, segment_ids)
    np.testing.assert_allclose(found[:1, 270:], expected, atol=1e-5)


@pytest.mark.parametrize("window", [None, 1, 129, 300])
def test_xla_skips_the_blocks_that_no_query_sees(window):
    query, key, value = np.random.default_rng(0).normal(size=(3, 1, 515, 1, 64)).astype("f4")
    arrays = query, key, value, np.ones((1, 515), "i4")
    compiled = jax.jit(functools.partial(xla.attend, window=window)).lower(*arrays).compile()

    reach = window and (window - 1, 0)
    expected = jax.nn.dot_product_attention(query, key, value, is_causal=True, local_window_size=reach)
    np.testing.assert_allclose(compiled(*arrays), expected, atol=1e-5)
    share = count_work(compiled).flops / (4 * 515**2 * 64)
    assert share == pytest.approx(xla.visited_share(515, window), rel=0.01)
    assert share < (0.63 if window in (None, 300) else 0.45)
