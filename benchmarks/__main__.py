"""Runs the benchmarks in turn, each peer from an environment of its own. One that fails stops no other."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.environments import compilers, not_installed, python_of
from benchmarks.machine import describe_machine
from meshwright.hardware import CHIPS, local_chips

Commands = list[list[str]]

_JOBS = Path(__file__).parent / "step_speed" / "jobs"
_WITHOUT_PEERS = """
    many_fits, init_memory, expert_work cpu, random_programs, layouts, layouts --cpu, planned_jobs.speed,
    planned_jobs.times, data_speed, data_speed.bucket, pretrained_weights,
    flipped_bits, service_scale, service_scale.pages, chaos, chaos --bucket,
    chaos.elastic, hostile_jobs
"""


def _module(name: str, *arguments: object, python: str = sys.executable) -> list[str]:
    return [python, "-m", f"benchmarks.{name}", *map(str, arguments)]


def _step(job: str, *arguments: object, peers: tuple[str, ...]) -> list[str]:
    pythons = (f"--{peer}-python={python}" for peer in peers if (python := python_of(peer)))
    return _module("step_speed", _JOBS / f"{job}.yaml", *arguments, *pythons)


def steps() -> Commands:
    """It needs no Ray."""
    match local_chips()[0].platform:
        case "cpu":
            return [_step(job, peers=("torch", "jax", "maxtext")) for job in ("small", "smollm2")]
        case "gpu":
            peers = ("torch", "jax")
            return [_step("gpt2", peers=peers), _step("llama-1b", "--document-tokens=1000", peers=peers)]
    return [_step("smollm2", peers=("jax", "maxtext"))]


def fsdp() -> Commands:
    chip, count = local_chips()
    if chip.platform == "tpu" or (chip.platform == "gpu" and count == 1):
        print("FSDP2 needs a CPU or two GPUs, so this part is left out.")
        return []
    return [_step("small" if chip.platform == "cpu" else "llama-1b", "--processes=2", peers=("torch",))]


def compiled(compiler: str, chip: str) -> Commands:
    """Needs the chip's compiler, and no chip."""
    if compiler not in compilers():
        print(f"The compiler for {chip} is not installed, so this part is left out.")
        return []
    job, python = Path(__file__).parent / "compiled_step" / "jobs" / f"{chip}.yaml", python_of("maxtext")
    beside_maxtext = [_module("compiled_step", job, f"--maxtext-python={python}")] if python else []
    lora = [_module("fine_tuning.gpu_memory")] if CHIPS[chip].platform == "gpu" else []
    return [*beside_maxtext, _module("planned_jobs.memory", CHIPS[chip].platform), *lora]


def fine_tuning() -> Commands:
    if not (python := python_of("trl")):
        return []
    return [
        _module("fine_tuning", f"--trl-python={python}"),
        _module("fine_tuning.quantized_loss", python=python),
    ]


def post_training() -> Commands:
    python = python_of("trl")
    speed = [_module("post_training.speed", f"--trl-python={python}")] if python else []
    return [*speed, _module("post_training.learning"), _module("post_training.distilled")]


_PARTS: dict[str, Callable[[], Commands]] = {
    "step": steps,
    "fsdp": fsdp,
    "fine-tuning": fine_tuning,
    "post-training": post_training,
    "service": lambda: [_module("service_overhead", _JOBS / "small.yaml")],
    "checkpoints": lambda: [_module("checkpoint_speed"), _module("bucket_checkpoints")],
    "recovery": lambda: [_module("recovery_speed", python=x)] if (x := python_of("ray")) else [],
    "queue": lambda: [_module("fair_share")],
    "sweeps": lambda: [_module("sweep_speed", python=x)] if (x := python_of("ray")) else [],
    "tpu": lambda: compiled("tpu", "v6e"),
    "gpu": lambda: compiled("cuda13", "h100"),
    "others": lambda: [_module(*line.split()) for line in _WITHOUT_PEERS.split(",")],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=[x for x in _PARTS if x != "others"])
    print(describe_machine(), flush=True)
    failed = []
    for part in parser.parse_args().parts:
        for command in _PARTS[part]():
            print(f"\n## {' '.join(command[2:])}\n", flush=True)
            if subprocess.run(command).returncode:
                failed.append(command[2])
    failed += [
        f"installing {x} (BENCH_{x.upper()}_PYTHON may name a Python that has it)" for x in not_installed
    ]
    if failed:
        print(f"\nFailed: {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
