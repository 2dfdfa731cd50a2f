"""Attention and its gradients in NumPy, to hold any kernel to."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np


def by_hand(query, key, value, cotangent, segment_ids, window):
    """The result and the three gradients, in NumPy, one token and one head at a time."""
    results = [np.zeros_like(array) for array in (query, query, key, value)]
    scale, group = query.shape[3] ** -0.5, query.shape[2] // key.shape[2]
    for row, ids in enumerate(segment_ids):
        start = 0
        for token, head in itertools.product(range(len(ids)), range(query.shape[2])):
            start = token if token and ids[token] != ids[token - 1] else start
            own, seen = (
                (row, token, head),
                (row, slice(max(start, token + 1 - (window or 10**6)), token + 1), head // group),
            )
            weights = np.exp(key[seen] @ query[own] * scale)
            weights /= weights.sum()
            results[0][own] = weights @ value[seen]
            by_scores = weights * ((value[seen] - results[0][own]) @ cotangent[own]) * scale
            results[1][own] = by_scores @ key[seen]
            results[2][seen] += np.outer(by_scores, query[own])
            results[3][seen] += np.outer(weights, cotangent[own])
    return results


@functools.cache
def with_gradients(kernel, window):
    def run(query, key, value, cotangent, segment_ids):
        result, pullback = jax.vjp(lambda *arrays: kernel(*arrays, segment_ids, window), query, key, value)
        return result, *pullback(cotangent)

    return jax.jit(run)


def assert_attends(kernel, segment_ids, window=None, heads=4, kv_heads=2, width=8, dtype=jnp.bfloat16):
    random = np.random.default_rng(0)
    arrays = [
        random.normal(size=(*segment_ids.shape, count, width)).astype(dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    ]
    expected = by_hand(*(array.astype(float) for array in arrays), segment_ids, window)
    tolerance = 0.02 if dtype == jnp.bfloat16 else 1e-5
    for actual, wanted in zip(with_gradients(kernel, window)(*arrays, segment_ids), expected, strict=True):
        np.testing.assert_allclose(np.float32(actual), wanted, rtol=tolerance, atol=2 * tolerance)


def row_of(lengths, padding, length):
    """The last document takes what the others leave."""
    ids = np.searchsorted(np.cumsum(lengths), np.arange(length), side="right") + 1
    return np.where(np.arange(length) < length - padding, ids, 0).astype(np.int32)
