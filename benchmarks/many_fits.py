"""`sharded_vmap` on one CPU device a core, beside `vmap` on one device, for the fits in examples/decay."""

import argparse
import importlib
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import meshwright as mw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "decay"))
    decay = importlib.import_module("decay")

    problems, in_axes = decay.problems(arguments.fits), (0, None, 0)
    ways: dict[str, Any] = {
        "vmap": jax.jit(jax.vmap(decay.fit, in_axes)),
        "sharded_vmap": mw.sharded_vmap(decay.fit, in_axes),
    }
    results = [way(*problems) for way in ways.values()]
    np.testing.assert_allclose(results[0], results[1], rtol=1e-6)
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(arguments.rounds):
        for name, way in ways.items():
            start = time.perf_counter()
            way(*problems).block_until_ready()
            seconds[name].append(time.perf_counter() - start)
    plain, ours = (statistics.median(times) for times in seconds.values())
    ratios = np.divide(seconds["vmap"], seconds["sharded_vmap"])
    print(f"{arguments.fits} fits, jax {jax.__version__}, {jax.device_count()} devices")
    print(f"vmap {plain:.3f} s, sharded_vmap {ours:.3f} s: {plain / ours:.2f} times as fast", end=" ")
    print(f"({ratios.min():.2f} to {ratios.max():.2f} over rounds)")


if __name__ == "__main__":
    main()
