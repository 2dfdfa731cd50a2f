"""The FLOPs of a step with 64 experts of which 4 are active, over those that the active experts need.

`cpu` compiles the step, and runs it on `expert: 4`. `h100` only compiles it, and needs the cuda extra.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

from meshwright.data import Batch
from meshwright.ops.experts.blocks import Blocks
from meshwright.planner.compiled.work import count_work
from meshwright.sharding import make_mesh
from meshwright.spec import ResolvedJob, load_job, resolve, resolve_resources
from meshwright.spec.model import load_family
from meshwright.training.compiler import compile_for
from meshwright.training.program import Program
from meshwright.training.save_and_stop import Requests
from meshwright.worker.compiling import compile_step, open_compiler

_JOB = Path(__file__).parent / "step_speed" / "jobs" / "experts.yaml"
_MOST = 1.2


def job(accelerator: str, devices: int) -> ResolvedJob:
    overrides = {"resources.accelerator": accelerator, "parallelism.mesh.expert": devices}
    return resolve(resolve_resources(load_job(_JOB, overrides)))


def active_flops(spec: ResolvedJob) -> tuple[float, float]:
    """Of the whole step, and of the experts alone."""
    assert spec.model is not None
    assert spec.data is not None
    architecture, length = load_family(spec.model).architecture(), spec.data.sequence_length
    weights = sum(each.size * each.used_share for each in architecture.parameters() if each.stacks)
    tokens = spec.training.batch_size * length
    return tokens * architecture.flops_per_token(length), tokens * 6 * weights


def compiled_ratio(spec: ResolvedJob) -> float:
    """A loop counts at its bound, and a kernel by formula."""
    work = count_work(
        compile_step(Program(spec, make_mesh(**spec.mesh.all_sizes, devices=open_compiler(spec))))
    )
    if unknown := work.unknown_loops + work.unknown_kernels:
        raise RuntimeError(f"The work of {', '.join(unknown)} is not known.")
    return work.flops * spec.resources.devices / active_flops(spec)[0]


def ratio_of_blocks_that_ran(spec: ResolvedJob) -> float:
    """Of the experts alone, on random tokens. Each product of blocks reports itself as it runs."""
    flops, real = list[float](), Blocks._dot

    def counting(self: Blocks, left: jax.Array, right: jax.Array, on_left: int, *others: Any) -> jax.Array:
        result = real(self, left, right, on_left, *others)
        size = 2.0 * math.prod(result.shape) * left.shape[on_left]
        jax.debug.callback(lambda _: flops.append(size), result[0, 0, 0])
        return result

    program = Program(spec, make_mesh(**spec.mesh.all_sizes))
    with mock.patch.object(Blocks, "_dot", counting):
        step = compile_for(spec.resources, program.trace_step().lower())
    assert spec.model is not None
    assert spec.data is not None
    shape = (spec.training.batch_size, spec.data.sequence_length)
    tokens = np.random.default_rng(0).integers(spec.model.vocab_size, size=shape, dtype=np.int32)
    ones = np.ones_like(tokens)
    batch = Batch(
        tokens, np.roll(tokens, -1), ones, ones.cumsum(axis=1, dtype=np.int32) - 1, ones.astype(np.float32)
    )
    requests = Requests().place(program.requests_sharding)
    jax.block_until_ready(step(program.init(), batch, requests, program.numbers))
    jax.effects_barrier()
    return sum(flops) / active_flops(spec)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("accelerator", choices=["cpu", "h100"])
    accelerator = parser.parse_args().accelerator
    jax.config.update("jax_num_cpu_devices", 4)
    ratios = {
        "the step on one device": compiled_ratio(job(accelerator, 1)),
        "the step on expert: 4, at even loads": compiled_ratio(job(accelerator, 4)),
    }
    if accelerator == "cpu":
        ratios["the experts' blocks that ran on expert: 4"] = ratio_of_blocks_that_ran(job(accelerator, 4))
    for name, ratio in ratios.items():
        print(f"| {accelerator}: {name} | {ratio:.3f} |")
    if max(ratios.values()) > _MOST:
        sys.exit(f"A ratio is above {_MOST}.")


if __name__ == "__main__":
    main()
