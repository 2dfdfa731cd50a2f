"""The kit's one report, in Markdown."""

import importlib.metadata
import re
import shlex

from benchmarks.kit.budget import Outcome, Verdict
from benchmarks.kit.stages import Stage
from benchmarks.machine import describe_machine

_SOFTWARE = re.compile(
    r"jax|jaxlib|jax-cuda.*-plugin|flax|optax|orbax-checkpoint|torch|triton|numpy|nvidia-(cudnn|nccl).*"
)
_MOST_CHARACTERS = 60_000
_NO_GPU = (
    "**No GPU was found. Every stage ran on the CPU at a small size, so no figure here describes a GPU.**"
)


def introduction(has_gpu: bool) -> str:
    names = {found.name.lower().replace("_", "-") for found in importlib.metadata.distributions()}
    versions = [f"{x} {importlib.metadata.version(x)}" for x in sorted(filter(_SOFTWARE.fullmatch, names))]
    machine = f"Machine: {describe_machine()}.\n\nSoftware: {', '.join(versions)}."
    return machine if has_gpu else f"{_NO_GPU}\n\n{machine}"


def render(introduction: str, stages: list[Stage], outcomes: dict[str, Outcome]) -> str:
    lines = ["# Meshwright's GPU kit", "", introduction, "", "| stage | result | seconds |", "|---|---|---|"]
    sections = []
    for stage in stages:
        if (outcome := outcomes.get(stage.name)) is None:
            lines.append(f"| {stage.name} | {Verdict.UNFINISHED} | |")
            continue
        lines.append(f"| {stage.name} | {outcome.verdict} | {outcome.seconds:.0f} |")
        sections += ["", f"## {stage.title}: {outcome.verdict}", "", "````"]
        sections += [f"$ {shlex.join(stage.command)}", _shortened(outcome.output.rstrip()), "````"]
    return "\n".join([*lines, *sections, ""])


def _shortened(output: str) -> str:
    if (excess := len(output) - _MOST_CHARACTERS) <= 0:
        return output
    half = _MOST_CHARACTERS // 2
    return f"{output[:half]}\n[{excess:,} characters are left out.]\n{output[-half:]}"
