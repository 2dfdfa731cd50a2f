import os
import subprocess
import sys

import pytest

from meshwright.launch.child import with_huge_pages

STEPS = """
from meshwright.worker.allocator import keep_freed_memory

keep_freed_memory()
import jax, jax.numpy as jnp, psutil

@jax.jit
def step(state, batch):
    return state + jax.lax.optimization_barrier(jnp.ones(25_000_000) * state + batch[0])[::1000].mean()

state, kept, sizes = jnp.zeros(()), [], []
step.lower(state, jnp.zeros(5000)).compile()
before = psutil.Process().memory_info().rss
for _ in range(16):
    state = step(state, jnp.zeros(5000)).block_until_ready()
    kept.append(bytearray(3000))
    sizes.append(psutil.Process().memory_info().rss - before)
print(max(sizes))
"""


@pytest.mark.processes
def test_memory_does_not_grow_from_step_to_step():
    """A step has 100 MB of temporary arrays, and the one before may not have freed its own yet."""
    variables = with_huge_pages({name: x for name, x in os.environ.items() if not name.startswith("MALLOC_")})
    growth = subprocess.run(
        [sys.executable, "-c", STEPS], env=variables, capture_output=True, check=True
    ).stdout
    assert int(growth) < 250e6


def test_the_users_own_tunables_win():
    tunables = with_huge_pages({"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"})["GLIBC_TUNABLES"]
    assert tunables.split(":") == ["glibc.malloc.hugetlb=1", "glibc.malloc.hugetlb=0"]
