"""The memory that it takes to put a model and its Adam state on 8 CPU devices, as a multiple of the state.

`init_sharded` runs beside the usual way, which is to create the state on one device and then move it.
Each has a process of its own, because a process has one peak.
"""

import argparse
import hashlib
import resource
import subprocess
import sys
from typing import Any

import jax
import numpy as np
import optax
import psutil

import meshwright as mw
from meshwright.sharding.init import ShardedInit

_DEVICES = 8


def measure(way: str, matrices: int, side: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _DEVICES)
    mesh = mw.make_mesh()

    def init(key: jax.Array) -> Any:
        weights = [jax.random.normal(key, (side, side)) for key in jax.random.split(key, matrices)]
        return weights, optax.adam(1e-3).init(weights)

    key, before = jax.random.key(0), psutil.Process().memory_info().rss
    state = (
        mw.init_sharded(init, key, mesh=mesh)
        if way == "init_sharded"
        else mw.reshard(jax.jit(init)(key), mesh)
    )
    jax.block_until_ready(state)
    rise = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        - before
    )

    size, digest = mw.describe(state).total_bytes, hashlib.sha256()
    for array in jax.tree.leaves(state):
        digest.update(np.asarray(array).tobytes())
    compiled = (
        ShardedInit(init, (key,), mesh, None).compile()
        if way == "init_sharded"
        else jax.jit(init).lower(key).compile()
    )
    memory: Any = compiled.memory_analysis()
    values = digest.hexdigest()[:12]
    held = memory.output_size_in_bytes + memory.temp_size_in_bytes + memory.argument_size_in_bytes
    print(f"| {way} | {size / 1e9:.2f} | {rise / size:.2f} | {held * _DEVICES / size:.2f} | {values} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrices", type=int, default=15)
    parser.add_argument("--side", type=int, default=4096)
    parser.add_argument("--way", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.way:
        measure(arguments.way, arguments.matrices, arguments.side)
        return
    print(f"| jax {jax.__version__} | state, GB | rise in peak / state | compiled / share | hash of values |")
    print("|---|---|---|---|---|", flush=True)
    for way in ("init_sharded", "init, then move"):
        subprocess.run(
            [sys.executable, "-m", "benchmarks.init_memory", *sys.argv[1:], "--way", way], check=True
        )


if __name__ == "__main__":
    main()
