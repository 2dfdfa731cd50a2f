"""Tries the user's code on virtual CPU devices, so that its mistakes show before a job takes a chip."""

import jax

from meshwright.sharding import make_mesh
from meshwright.spec import JobSpec
from meshwright.spec.mesh_axes import MeshSpec
from meshwright.task.definition import Task
from meshwright.task.entry import find_entry
from meshwright.training.program import Program

_MOST_DEVICES = 256


def use_virtual_devices(spec: JobSpec) -> None:
    """Keeps JAX off this host's chips. It must come before JAX's first use."""
    devices = spec.resources.devices
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices if devices <= _MOST_DEVICES else 1)


def rehearse(spec: JobSpec, task: Task | None) -> None:
    """A script is imported. A task's step is traced, which allocates and compiles nothing."""
    mesh = spec.mesh if spec.resources.devices <= _MOST_DEVICES else MeshSpec()
    if spec.script:
        find_entry("script", spec.script)
        return
    spec = spec.replace("resources", accelerator="cpu").replace("parallelism", mesh=mesh)
    program = Program(spec, make_mesh(**mesh.sizes), task)
    program.trace_step()
    if program.task.eval_batch:
        program.trace_evaluation(spec.training.batch_size)
