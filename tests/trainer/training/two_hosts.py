"""One of two hosts. It writes the tiny job's trajectory on each of three meshes to a file."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from meshwright.launch import Group
from meshwright.training.program import Program
from meshwright.worker.group import join
from tests.trainer.jobs import tiny_job, trajectory

rank, coordinator, output = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
join(Group(int(rank), 2, coordinator), "cpu", 2)

orders = {
    "fsdp across hosts": ([0, 1, 2, 3], (1, 2, 2)),
    "tensor across hosts": ([0, 2, 1, 3], (1, 2, 2)),
    "shuffled": ([3, 0, 1, 2], (2, 2, 1)),
}
results = {}
for name, (order, shape) in orders.items():
    mesh = Mesh(np.array(jax.devices())[order].reshape(shape), ("data", "fsdp", "tensor"))
    results[name] = trajectory(Program(tiny_job(**mesh.shape), mesh))
Path(output).write_bytes(pickle.dumps(results))
