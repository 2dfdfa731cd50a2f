"""Tries the user's code on virtual CPU devices, so that its mistakes show before a job takes a chip."""

import jax

from meshwright.sharding import make_mesh
from meshwright.spec import JobSpec
from meshwright.spec.job import MeshSpec
from meshwright.training.loading import find_entry
from meshwright.training.program import Program

_MOST_DEVICES = 256


def rehearse(spec: JobSpec) -> None:
    """A script is imported. A task's step is traced, which allocates and compiles nothing."""
    mesh = spec.mesh if spec.resources.devices <= _MOST_DEVICES else MeshSpec()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", mesh.batch_shards * mesh.tensor)
    if spec.script:
        find_entry("script", spec.script)
        return
    spec = spec.replace("resources", accelerator="cpu").replace("parallelism", mesh=mesh)
    program = Program(spec, make_mesh(mesh.data, mesh.fsdp, mesh.tensor))
    program.trace_step()
    if program.task.eval_batch:
        program.trace_evaluation(spec.training.batch_size)
