import os
import subprocess
import sys

import pytest

from meshwright.launch.child import with_huge_pages

STEPS = """
from meshwright.hardware.allocator import keep_blocks_if_light, keep_freed_memory

keep_freed_memory()
import jax, jax.numpy as jnp, psutil, sys

@jax.jit
def step(state, batch):
    return state + jax.lax.optimization_barrier(jnp.ones(25_000_000) * state + batch[0])[::1000].mean()

state, kept, sizes = jnp.zeros(()), [], []
step.lower(state, jnp.zeros(5000)).compile()
keep_blocks_if_light(float(sys.argv[1]), int(float(sys.argv[2])))
before = psutil.Process().memory_info().rss
for _ in range(16):
    state = step(state, jnp.zeros(5000)).block_until_ready()
    kept.append(bytearray(3000))
    sizes.append(psutil.Process().memory_info().rss - before)
print(max(sizes), min(sizes))
"""


def growth(flops, temporary_bytes):
    """The most and the least that the process holds after a step, which has 100 MB of temporary arrays."""
    variables = with_huge_pages({name: x for name, x in os.environ.items() if not name.startswith("MALLOC_")})
    command = [sys.executable, "-c", STEPS, str(flops), str(temporary_bytes)]
    return [*map(int, subprocess.run(command, env=variables, capture_output=True, check=True).stdout.split())]


@pytest.mark.processes
@pytest.mark.parametrize(("flops", "size"), [(1e12, 1e8), (1e6, 1e13)], ids=["heavy", "light, with no room"])
def test_memory_does_not_grow_from_step_to_step(flops, size):
    """The step before may not have freed its arrays yet."""
    most, least = growth(flops, size)

    assert most < 250e6
    assert least < 50e6


@pytest.mark.processes
def test_a_light_step_keeps_its_memory():
    assert growth(1e6, 1e8)[1] > 90e6


def test_the_users_own_tunables_win():
    tunables = with_huge_pages({"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"})["GLIBC_TUNABLES"]
    assert tunables.split(":") == ["glibc.malloc.hugetlb=1", "glibc.malloc.hugetlb=0"]
