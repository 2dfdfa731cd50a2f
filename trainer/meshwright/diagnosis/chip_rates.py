"""Measures one chip's matrix-multiplication rate and memory bandwidth."""

import functools
import math
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

_CALLS = 8
_ROWS_COMPARED = 16


def seconds_per_call(step: Callable[[jax.Array], jax.Array], x: jax.Array) -> tuple[float, jax.Array]:
    """The mean time of `step`, and its last result. Calls are queued back to back, to hide dispatch time."""
    start = time.perf_counter()
    for _ in range(_CALLS):
        x = step(x)
    x.block_until_ready()
    return (time.perf_counter() - start) / _CALLS, x


def product_rate(device: jax.Device) -> tuple[float, bool]:
    """A matrix product's FLOP/s, and whether its result matches NumPy's. It uses bf16, or f32 on a CPU."""
    is_cpu = device.platform == "cpu"
    matrix = _random_matrix(512, jnp.float32) if is_cpu else _random_matrix(8192, jnp.bfloat16)
    weight = jax.device_put(matrix, device)
    product = _multiply(weight, weight)
    rows = slice(None, None, len(matrix) // _ROWS_COMPARED)
    expected = matrix[rows].astype(np.float32) @ matrix.astype(np.float32)
    error = np.abs(np.asarray(product)[rows].astype(np.float32) - expected).max()
    # Each trial starts from the same product, since a long chain would drift toward zero or infinity.
    seconds = _typical(lambda: seconds_per_call(lambda x: _multiply(x, weight), product)[0], is_cpu)
    return 2 * len(matrix) ** 3 / seconds, bool(error <= 0.02 * np.abs(expected).max())


def memory_rate(device: jax.Device) -> float:
    """The bytes that are read and written in a second."""
    is_cpu = device.platform == "cpu"
    x = _increase(jax.device_put(np.zeros((2**13 if is_cpu else 2**17, 1024), np.float32), device))

    def trial() -> float:
        nonlocal x
        seconds, x = seconds_per_call(_increase, x)
        return seconds

    return 2 * x.nbytes / _typical(trial, is_cpu)


_multiply = jax.jit(jnp.matmul)
_increase = jax.jit(lambda x: x + 1, donate_argnums=0)


@functools.cache
def _random_matrix(size: int, dtype: type) -> np.ndarray:
    """Random values, since a chip draws less power on zeros and would seem faster than it is in training."""
    normal = np.random.default_rng(0).standard_normal((size, size), np.float32)
    return (normal / math.sqrt(size)).astype(dtype)


def _typical(trial: Callable[[], float], is_cpu: bool) -> float:
    """The median time of `trial`. An accelerator runs for long enough to reach its power limit."""
    times, end = list[float](), time.perf_counter() + (0.1 if is_cpu else 1.0)
    while len(times) < 3 or time.perf_counter() < end:
        times.append(trial())
    return statistics.median(times)
