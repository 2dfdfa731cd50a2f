"""Compiles a planned step for its target, to set the compiler's figures beside ours."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

from meshwright.hardware import CHIPS, local_chips
from meshwright.hardware.gpu_targets import target_config, topology_of
from meshwright.hardware.local import gpu_name
from meshwright.objectives.rollouts import generator_for
from meshwright.ops.attention import cudnn
from meshwright.ops.kernel import Kernel
from meshwright.planner.compiled.work import count_work
from meshwright.schema.errors import one_of
from meshwright.sharding import make_mesh
from meshwright.spec import InputError, JobPlan, JobSpec
from meshwright.spec.job import ResourcesSpec
from meshwright.task.definition import Task
from meshwright.training.annotating import wave_of
from meshwright.training.compiler import compile_for
from meshwright.training.planning.plan import Decision
from meshwright.training.program import Program

_LIBTPU_SETTINGS = {
    "TPU_SKIP_MDS_QUERY": "1",  # Otherwise it asks a cloud's metadata host about this machine.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # Its lock guards chips, and none is opened.
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",  # These two only spare the user warnings about this machine.
    "TPU_WORKER_HOSTNAMES": "localhost",
}
# Whatever it calls the figure, the TPU compiler's refusal gives the whole program's memory.
_NEEDED = re.compile(r"(?:Used |HLO temporaries \()([\d.]+)([KMGT])")
_STAND_IN_NOTE = (
    "cuDNN's attention compiles only on a GPU, so a stand-in with the same operands, results and workspace "
    "took its place in this compile."
)


def open_compiler(spec: JobSpec) -> list[Any]:
    """Returns the devices to compile for. Call it before JAX's first use."""
    resources = spec.resources
    chip, count = resources.chip, resources.devices
    if chip.platform == "tpu":
        if not importlib.util.find_spec("libtpu"):
            raise InputError("--compile: compiling for a TPU needs libtpu. Install Meshwright's tpu extra.")
        os.environ.update(_LIBTPU_SETTINGS | dict(os.environ))
        generation = chip.like or chip.name
        name = f"{generation}:{resources.topology}"
        # A v4 chip's two cores act as one device, which libtpu assumes only for later chips.
        cores = {"chip_config_name": "megacore"} if generation == "v4" else {}
        try:
            return topologies.get_topology_desc(name, "tpu", num_slices=resources.slices, **cores).devices
        except jax.errors.JaxRuntimeError as error:
            raise InputError(f"resources.topology: libtpu has no {name}. {error}") from None
    if chip.platform == "gpu":
        return _open_gpu_compiler(resources)
    devices = jax.devices("cpu")
    if len(devices) < count:
        raise InputError(
            f"--compile: the job has {count} CPU devices, and this machine can compile for {len(devices)}. "
            "Leave the flag out, or plan a smaller request."
        )
    return devices[:count]


def _open_gpu_compiler(resources: ResourcesSpec) -> list[Any]:
    """This machine's own GPUs if they are the job's, since only they can compile cuDNN's kernels."""
    if not importlib.util.find_spec("jax_plugins"):
        raise InputError(
            "--compile: compiling for a GPU needs its compiler. Install Meshwright's cuda extra."
        )
    chip, (here, count) = resources.chip, local_chips()
    is_at_hand = here.platform == "gpu" and chip.describes(gpu_name())
    if is_at_hand and resources.devices <= count:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        jax.config.update("jax_platforms", "cuda,cpu")
        return jax.devices("gpu")[: resources.devices]
    if (config := target_config(chip)) is None:
        known = one_of(name for name, other in CHIPS.items() if target_config(other))
        raise InputError(
            f"--compile: the compiler cannot be told what {chip.name} is, and this machine lacks "
            f"{resources.devices} of them. Set resources.accelerator to {known}."
        )
    # Otherwise the plugin checks for a GPU's libraries, and does not load on a machine that has no driver.
    jax.config.update("jax_platforms", "cpu")
    shape = topology_of(chip, resources.hosts, resources.devices_per_host)
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology=shape).devices


def compile_step(program: Program) -> jax.stages.Compiled:
    """Compiles for the devices that `open_compiler` gave. A GPU that is not here gets stand-in kernels."""
    resources, device = program.spec.resources, program.mesh.devices.flat[0]
    if device.platform != "gpu" or device in jax.devices():
        return compile_for(resources, program.trace_step().lower(), program.options)
    with contextlib.ExitStack() as stack:
        for kernel in Kernel.__subclasses__():
            for stand_in in kernel.stand_ins(resources.chip.compute_capability):
                stack.enter_context(stand_in)
        return compile_for(resources, program.trace_step().lower(), program.options | cudnn.STAND_IN_OPTIONS)


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """What one device holds at most. A donated argument and its result count once."""
    memory = compiled.memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def _sampling_bytes(program: Program) -> int | None:
    if (wave := wave_of(program)) is None:
        return None

    def compile(_: str, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        return compile_for(program.spec.resources, lower(), program.options)

    model, target = program.model_in(program.states.abstract), program.sampling_target()
    return generator_for(program.spec, model, target, wave.prompts, [0], compile).peak_bytes


def with_compiled_figures(decision: Decision, task: Task, devices: list[Any]) -> JobPlan:
    spec, plan = decision.spec, decision.plan
    mesh = make_mesh(**spec.mesh.all_sizes, devices=devices)
    try:
        compiled = compile_step(program := Program(spec, mesh, task))
        sampling = _sampling_bytes(program)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        found = _NEEDED.search(str(error))
        needed = found and round(float(found[1]) * 1024 ** " KMGT".index(found[2]))
        notes = (*plan.notes, f"The compiler refuses it: {error}")
        return plan.model_copy(update={"compiled_peak_bytes": needed, "compiled_fits": False, "notes": notes})
    memory, work = compiled.memory_analysis(), count_work(compiled)
    assert memory is not None
    peak = max(peak_bytes(compiled), memory.argument_size_in_bytes + (sampling or 0)) + plan.memory.get(
        "runtime", 0
    )
    is_tpu = spec.resources.chip.platform == "tpu"  # Its compiler has checked the limit itself.
    figures: dict[str, Any] = {
        "compiled_peak_bytes": peak,
        "compiled_sampling_bytes": sampling,
        "compiled_fits": is_tpu or plan.limit_bytes is None or peak <= plan.limit_bytes,
    }
    if not work.unknown_loops and not work.unknown_kernels:
        figures["compiled_flops"] = work.flops
    if not work.may_send_more:
        figures["compiled_collective_bytes"] = work.collective_bytes
    if cudnn.STAND_IN in (compiled.as_text() or ""):
        figures["notes"] = (*plan.notes, _STAND_IN_NOTE)
    return plan.model_copy(update=figures)
