"""Compares layouts by a formula over what the TPU compiler makes of them. It needs no TPU."""

from jax.experimental import topologies

import meshwright as mw
from benchmarks.layouts.cache import Cache, compile_text
from benchmarks.layouts.program import Program
from meshwright.planner.compiled.work import count_text

TOPOLOGY = "v5e:2x4"
PEAK_FLOPS = 197e12
BYTES_A_SECOND = 9e10
"""One link of 4.5e10 on each of two axes."""


def judge(program: Program, cache: Cache, hand_only: bool) -> float | None:
    """Prints a row for each layout, and returns our seconds over the best hand-written layout's."""
    devices = topologies.get_topology_desc(platform="tpu", topology_name=TOPOLOGY).devices
    arguments = program.abstract()
    print(f"{'layout':<44}{'ms':>10}{'GFLOPs':>12}{'MB sent':>11}  fits")
    best = min(
        _score(name, cache.compile_text(step.lower(*arguments)))
        for name, step in program.hand_written(devices)
    )
    if best == float("inf"):
        raise RuntimeError("No hand-written layout fits, so there is nothing to compare with.")
    if hand_only:
        return None
    fast = mw.parallelize(program.step, devices=devices)
    name = f"ours: {dict(fast.plan(*arguments).mesh)}"
    return _score(name, compile_text(fast.lower(*arguments))) / best


def _score(name: str, text: str | None) -> float:
    if text is None:
        print(f"{name:<44}{'-':>10}{'-':>12}{'-':>11}  no", flush=True)
        return float("inf")
    work = count_text(text)
    if unknown := work.unknown_loops + work.unknown_kernels:
        raise RuntimeError(f"{name}: the work of {', '.join(unknown)} is not known, so it cannot be judged.")
    seconds = work.flops / PEAK_FLOPS + work.collective_bytes / BYTES_A_SECOND
    figures = f"{seconds * 1e3:>10.3f}{work.flops / 1e9:>12,.1f}{work.collective_bytes / 1e6:>11,.1f}"
    print(f"{name:<44}{figures}  yes", flush=True)
    return seconds
