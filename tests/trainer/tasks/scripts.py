import jax
import numpy as np
import optax
from jax.sharding import Mesh

import meshwright as mw
from tests.trainer.tasks.models import plain_task


def only_the_lead_returns():
    spread = mw.shard_batch(np.arange(8), jax.sharding.get_mesh())
    return spread if jax.process_index() == 0 else None


def unseeded_task():
    return plain_task(weights=lambda: {"up": np.random.default_rng().normal(size=(8, 16))})


def across_hosts():
    mesh = jax.sharding.get_mesh()
    other = Mesh(np.array(jax.devices())[[3, 0, 1, 2]].reshape(2, 2), ("batch", "model"))
    keys = jax.random.split(jax.random.key(0), 4)
    tree = mw.reshard({"w": np.arange(256 * 128).reshape(256, 128), "keys": keys, "f": len}, mesh)
    moved = mw.reshard(tree, other)
    moments = mw.init_sharded(optax.adam(1e-3).init, np.ones((256, 128), "f4"), mesh=mesh)
    back = mw.reshard(moved, mesh)
    return {
        "mesh": dict(mesh.shape),
        "whole": mw.shard_batch(np.arange(8), mesh),
        "per_host": mw.shard_batch(np.full(2, jax.process_index()), mesh, per_host=True),
        "shards": [x.addressable_shards[0].data.shape[0] for x in (tree["w"], moved["w"], moments[0].mu)],
        "sum": back["w"].sum(),
        "squares": np.asarray(mw.sharded_vmap(lambda x: x * x)(np.arange(5))),
        "keys_agree": (back["keys"] == tree["keys"]).all(),
        "nan": np.float32("nan"),
    }
