"""A tree with a leaf of every kind, and what must hold of one that has been moved."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh


def mixed_tree():
    random = np.random.default_rng(0)
    return {
        "scalar": jnp.float32(3.5),
        "ranks": [
            jnp.asarray(random.normal(size=(8, 64, 3, 16)[:rank]), jnp.float32) for rank in (1, 2, 3, 4)
        ],
        "numpy": (random.normal(size=(16, 2048)).astype("f4"), np.int32(7), np.arange(8) % 3 == 0),
        "a.b/c": jnp.arange(24, dtype=jnp.bfloat16).reshape(8, 3),
        "complex": jnp.arange(8) * (1 + 2j),
        "empty": jnp.zeros((8, 0)),
        "key": jax.random.key(1),
        "keys": jax.random.split(jax.random.key(2, impl="rbg"), 8),
        "others": [None, "text", jax.nn.relu, 3, np.array(["a", "b"])],
    }


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if not hasattr(wanted, "dtype") or str(wanted.dtype).startswith("<U"):
            assert got is wanted
            continue
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if jax.dtypes.issubdtype(wanted.dtype, jax.dtypes.prng_key):
            got, wanted = jax.random.key_data(got), jax.random.key_data(wanted)
        np.testing.assert_array_equal(got, wanted)


def batch_and_model_mesh():
    return Mesh(np.array(jax.devices()).reshape(2, 4), ("batch", "model"))


def shard_shape(array):
    return array.sharding.shard_shape(array.shape)
