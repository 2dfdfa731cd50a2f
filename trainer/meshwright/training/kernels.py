"""Describes the kernels that a job's step uses, and checks them against their references on this chip."""

import contextlib
import hashlib
import os
import socket
import sys
from pathlib import Path

import jax
import jaxlib
import numpy as np
from jax.experimental import multihost_utils

from meshwright.compile_cache.by_job import OWN_SOURCE
from meshwright.compile_cache.toolchain import FLAG_VARIABLES
from meshwright.hardware.local import read_system_file
from meshwright.ops.attention import AttentionKernel, cudnn
from meshwright.ops.experts import GroupedKernel
from meshwright.ops.kernel import Kernel, choose, noting_uses
from meshwright.ops.target import Target
from meshwright.ops.verification import KernelRefusedError, verify
from meshwright.storage import home
from meshwright.training.program import Program


class WrongKernelError(Exception):
    pass


def kernel_uses(program: Program) -> list[Kernel]:
    """The sizes of each kernel call. A task that declares them spares a restart the trace."""
    task = program.task
    # Where rows are split, attention's kernel depends on the mesh, which a task's declaration does not know.
    if task.traits.kernels and not program.layout.token_axes:
        return task.traits.kernels(np.dtype(program.target(program.layout).dtype).name)
    with noting_uses() as uses:
        program.trace_step()
        if task.eval_loss and (task.eval_batch or program.spec.data):
            program.trace_evaluation(program.spec.training.batch_size)
        if task.traits.measure:
            program.trace_measure()
    return uses


def attention_kernel(program: Program, uses: list[Kernel]) -> tuple[str | None, list[str]]:
    """The kernel's name, and notes: what runs the experts, and why the step is slower than it could be."""
    target, training = program.target(program.layout), program.spec.training
    chosen = dict(choose(target, sizes) for sizes in uses if isinstance(sizes, AttentionKernel))
    notes = [
        f"Attention runs on {kernel.name}, which is slower, because {why}."
        for kernel, why in chosen.items()
        if why
    ]
    notes += _notes_on_experts(target, [sizes for sizes in uses if isinstance(sizes, GroupedKernel)])
    if chosen and target.platform == "gpu" and not program.compute_capability:
        notes.append("This GPU's generation is not known, so it is planned with Hopper's attention kernel.")
    if target.platform == "gpu" and target.compute_capability < 8 and training.precision == "bf16":
        notes.append("This GPU has no bf16 instructions, so its products are no faster than in f32.")
    elif target.platform != "cpu" and training.precision == "f32":
        notes.append("Products in f32 take several times as long as with training.precision: bf16.")
    return ", ".join(dict.fromkeys(kernel.name for kernel in chosen)) or None, notes


def _notes_on_experts(target: Target, uses: list[GroupedKernel]) -> list[str]:
    """One sentence for each grouped product that runs. A CPU has only one, so there is nothing to say."""
    if target.platform == "cpu":
        return []
    reasons: dict[str, str | None] = {}
    for sizes in uses:
        kernel, why = choose(target, sizes)
        reasons.setdefault(kernel.name, why)
    notes = []
    for name, why in reasons.items():
        subject = "Some of the experts' products" if why and len(reasons) > 1 else "The experts' products"
        notes.append(f"{subject} run on {name}" + (f", which is slower, because {why}." if why else "."))
    return notes


def describe_kernels(program: Program, uses: list[Kernel]) -> str | None:
    """The first line that a job logs, or None if its task does not call `mw.attend`."""
    name, notes = attention_kernel(program, uses)
    return name and " ".join([f"Attention: {name}. Precision: {program.spec.training.precision}.", *notes])


def prove_kernels(program: Program, uses: list[Kernel]) -> None:
    """Every host must call this. If a kernel fails to compile on any host, all hosts use the next one."""
    device = program.mesh.local_devices[0]
    pending = list(uses)
    while pending:
        sizes, is_refused = pending.pop(0), False
        try:
            _prove(program, sizes, device)
        except KernelRefusedError as refusal:
            print(f"The kernel {refusal.key[0]} failed to compile: {refusal.__cause__}", file=sys.stderr)
            is_refused = True
        if multihost_utils.process_allgather(np.array(is_refused)).any():
            kernel, _ = choose(program.target(program.layout), sizes)
            program.refused_kernels |= {(kernel.name, sizes.width)}
            pending = list(uses)  # Other sizes with this width get the next kernel too.
            jax.clear_caches()  # A task's own jitted functions were traced with the refused one.


def _prove(program: Program, sizes: Kernel, device: jax.Device) -> None:
    target = program.target(program.layout)
    made_from = (
        sizes,
        (target.platform, target.compute_capability, target.exact, sorted(target.refused)),
        # Hosts may share a home, and one chip's pass must not excuse another.
        (
            socket.gethostname(),
            device.local_hardware_id,
            os.environ.get("CUDA_VISIBLE_DEVICES"),
            device.device_kind,
        ),
        read_system_file(Path("/proc/driver/nvidia/version")),
        device.client.platform_version,
        cudnn.version() if device.platform == "gpu" else None,
        (jax.__version__, jaxlib.__version__),
        [os.environ.get(name) for name in FLAG_VARIABLES],
        OWN_SOURCE,
    )
    proof = home() / "cache" / "kernels" / hashlib.sha256(repr(made_from).encode()).hexdigest()
    if os.path.exists(proof):
        return
    verdict = verify(sizes, target, device)
    if not verdict.ok:
        raise WrongKernelError(
            f"The kernel for {verdict.name} differs from its reference on {device.device_kind}, so nothing "
            f"was trained. {verdict.detail} `meshwright check` tests each chip."
        )
    with contextlib.suppress(OSError):  # Without the note, the next start only proves it again.
        proof.parent.mkdir(parents=True, exist_ok=True)
        proof.write_text(f"{verdict.name} on {device.device_kind}. {verdict.detail}\n")
