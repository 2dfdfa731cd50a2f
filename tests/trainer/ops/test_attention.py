import functools

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.ops.attention import splash, xla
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


def test_splash_attends_within_documents_at_a_length_that_needs_padding():
    assert_attends_within_documents(functools.partial(splash.attend, interpret=True), length=301)
