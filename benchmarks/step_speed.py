"""Our step beside PyTorch's and a plain JAX loop's, on one model and one CPU device, in one run.

Each contestant is a process of its own that compiles once and then waits. They are timed in turn, round after
round, so that a machine whose speed drifts treats them alike.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from meshwright.hardware import cpu_has_bf16
from meshwright.spec import JobSpec, load_job, resolve, resolve_resources

_ROOT = Path(__file__).parent.parent
_OURS = "Meshwright"
# Our CPU workers have glibc keep freed memory. That helps the peers as much, so all run with it.
_SETTINGS = {
    "JAX_PLATFORMS": "cpu",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}


class Contestant:
    def __init__(self, python: str, module: str, spec: JobSpec, *options: str) -> None:
        self._process = subprocess.Popen(
            [python, "-m", f"benchmarks.contestants.{module}", json.dumps(spec.document()), *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=_ROOT,
            env=os.environ | _SETTINGS,
        )
        self.about = self._read()
        if not spec.model or self.about["parameters"] != spec.model.parameter_count:
            raise SystemExit(
                f"{module} has {self.about['parameters']} parameters, so it is not the same model."
            )

    def seconds_a_step(self, steps: int) -> float:
        print(steps, file=self._process.stdin, flush=True)
        return self._read()["seconds"] / steps

    def close(self) -> None:
        self._process.communicate()

    def _read(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"A contestant ended with status {self._process.wait()}.")
        return json.loads(line)


def race(spec: JobSpec, torch_python: str | None, rounds: int, steps: int) -> None:
    entries = {
        _OURS: (sys.executable, "ours"),
        "plain JAX, scanned": (sys.executable, "plain_jax", "scan"),
        "plain JAX, unrolled": (sys.executable, "plain_jax", "unroll"),
    }
    if torch_python:
        entries |= {f"PyTorch, {how}": (torch_python, "pytorch", how) for how in ("eager", "compiled")}
    assert spec.data is not None
    tokens = spec.training.batch_size * spec.data.sequence_length
    speeds: dict[str, list[float]] = {name: [] for name in entries}
    with contextlib.ExitStack() as stack:
        contestants = {
            name: stack.enter_context(contextlib.closing(Contestant(python, module, spec, *options)))
            for name, (python, module, *options) in entries.items()
        }
        for _ in range(rounds):
            for name, contestant in contestants.items():
                speeds[name].append(tokens / contestant.seconds_a_step(steps))
    print(
        f"\n| {spec.training.precision} | version | first loss | tokens/s | ours / this | range over rounds |"
    )
    print("|---|---|---|---|---|---|")
    for name, contestant in contestants.items():
        about, median = contestant.about, statistics.median(speeds[name])
        ratios = [ours / theirs for ours, theirs in zip(speeds[_OURS], speeds[name], strict=True)]
        print(
            f"| {name} | {about['version']} | {about['loss']:.2f} | {median:,.0f} | "
            f"{statistics.median(speeds[_OURS]) / median:.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", help="a job file, which gives the model, the batch and the optimizer")
    parser.add_argument("--torch-python", help="a Python that has PyTorch; without it, only JAX runs")
    # Without bf16 instructions, one of PyTorch's bf16 steps can take minutes.
    native = ["f32", "bf16"] if cpu_has_bf16() else ["f32"]
    parser.add_argument("--precision", nargs="+", choices=["f32", "bf16"], default=native)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in a round")
    arguments = parser.parse_args()
    print(f"{_processor()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for precision in arguments.precision:
        overrides = {
            "data.train": "builtin:random",
            "data.cache": os.devnull,
            "training.precision": precision,
            "training.steps": 1_000_000,
            "parallelism": None,
            "resources": None,
        }
        spec = resolve(resolve_resources(load_job(arguments.job, overrides)))
        race(spec, arguments.torch_python, arguments.rounds, arguments.steps)


if __name__ == "__main__":
    main()
