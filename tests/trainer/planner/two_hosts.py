"""One of two processes that run functions under `parallelize`. It takes a port and a rank."""

import sys

import jax
import numpy as np

import meshwright as mw
from meshwright.worker.gloo import keep_cpu_collectives_on
from tests.trainer.planner.programs import layer, normal, on_slow_chips


def check(fast, arguments, expected):
    result, plan = fast(*arguments), fast.plan(*arguments)
    assert len(result.sharding.device_set) == 4
    for shard in result.addressable_shards:
        np.testing.assert_allclose(shard.data, expected[shard.index], rtol=0, atol=1e-5)
    print("plan", plan.mesh, plan.layouts)
    return result


def main(port, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    keep_cpu_collectives_on("127.0.0.1")
    x, w = normal(64, 16), normal(16, 16, seed=1)
    y = np.tanh(x @ w)

    def twice(x):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layer(s[1], w)), (0, x))[1]

    split = check(on_slow_chips(twice), (x,), np.tanh(y @ w))
    assert not split.is_fully_replicated
    # An array that spans the hosts goes back in. Alone, the second host would split nothing.
    fast = (mw.parallelize if rank else on_slow_chips)(lambda y, scale: scale * y.T @ y)
    check(fast, (split, 0.5), 0.5 * np.tanh(y @ w).T @ np.tanh(y @ w))
    assert check(mw.parallelize(layer), (jax.numpy.asarray(x), w), y).is_fully_replicated


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
