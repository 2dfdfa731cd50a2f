"""DPO and GRPO with LoRA on SmolLM2-135M-Instruct beside TRL, on this machine's CPU in f32.

Each contestant is one whole command that makes one pass over the same records, with empty caches but for
the model's files. It is measured from outside.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

from benchmarks.data_speed.preparing import read_corpus
from benchmarks.fine_tuning.chats import MODEL
from benchmarks.fine_tuning.timing import Timing, measure, measure_job
from benchmarks.machine import describe_machine
from benchmarks.planned_jobs.command import Document
from benchmarks.post_training import records
from benchmarks.step_speed.runner import KEEPS_MEMORY
from meshwright.launch.child import with_huge_pages

_RANK, _GROUP, _RATE = 8, 8, 1e-5
_OURS = "meshwright"

# By default TRL pads to a multiple of 128 tokens, and computes each layer twice. Both are slower on a CPU.
_TRL = {"pad_to_multiple_of": None, "gradient_checkpointing": False, "bf16": False}
_CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"max_memory_percent": 0.05},
}
# How many pairs or answers go through the model at once, and further settings.
_SETTINGS: dict[str, dict[str, tuple[int, dict[str, Any]]]] = {
    "dpo": {"trl-1": (1, {}), "trl-2": (2, {})},
    "grpo": {"trl-4": (4, {}), "trl-continuous": (4, _CONTINUOUS), "trl-2": (2, {})},
}
_USUAL = [_OURS, "trl-1", "trl-4", "trl-continuous"]


@dataclass(frozen=True)
class _Result:
    name: str
    timing: Timing
    rates: list[float]
    """In steady state: pairs a second, or answers and their tokens a second."""


def _job(data: Path, objective: Document, length: int, rows: int) -> Document:
    return {
        "model": {"pretrained": MODEL, "lora": {"rank": _RANK, "alpha": 2 * _RANK}},
        "objective": objective,
        "data": {"train": str(data), "sequence_length": length},
        "training": {"epochs": 1, "batch_size": rows, "log_every_steps": 1, "precision": "f32"},
        "optimizer": {"learning_rate": _RATE},
        "resources": {"accelerator": "cpu", "devices_per_host": 1},
    }


def _trl_runs(
    part: str, data: Path, a_step: int, settings: dict[str, Any], arguments: argparse.Namespace
) -> Iterator[tuple[str, Timing]]:
    """A step has `a_step` pairs or answers. The allocator keeps all freed memory, in huge pages."""
    for name, (at_once, more) in _SETTINGS[part].items():
        if name in arguments.only:
            given = _TRL | settings | more | {"learning_rate": _RATE, "num_train_epochs": 1}
            given["per_device_train_batch_size"] = at_once
            given["gradient_accumulation_steps"] = math.ceil(a_step / at_once)
            with tempfile.TemporaryDirectory() as folder:
                script = [arguments.trl_python, "-m", f"{__package__}.trl_command", part.upper()]
                command = [*script, MODEL, str(data), folder, str(_RANK), json.dumps(given)]
                yield name, measure(command, with_huge_pages({}) | KEEPS_MEMORY)


def _step_seconds(timing: Timing) -> float:
    """The mean of the steps after the first. Both sides report a step before they begin the next."""
    if len(timing.steps) < 2:
        sys.exit("A steady speed needs two steps, and this run had one. Raise --pairs or --steps.")
    return float(np.diff(timing.steps).mean())


def dpo(data: Path, arguments: argparse.Namespace) -> Iterator[_Result]:
    """Both sides run the reference as they come to a pair, so every step's time has the reference's pass."""
    count, length = arguments.pairs, arguments.row_length
    records.write(data, records.pairs(read_corpus(arguments.corpus), count))
    if _OURS in arguments.only:
        timing = measure_job("train", _job(data, {"kind": "dpo"}, length, rows=1))
        # Each step is the same work, so a row that is partly empty counts against us.
        seconds = _step_seconds(timing) * len(timing.steps)
        yield _Result(_OURS, timing, [count / seconds])
    for name, timing in _trl_runs("dpo", data, 4, {"max_length": None}, arguments):
        tokens = [report["num_tokens"] for report in timing.reports]
        steady_pairs = count * (1 - tokens[0] / tokens[-1])
        yield _Result(name, timing, [steady_pairs / (_step_seconds(timing) * (len(tokens) - 1))])


def grpo(data: Path, arguments: argparse.Namespace) -> Iterator[_Result]:
    """Neither side has a KL term, and both train on an answer that was cut off."""
    answers, longest = arguments.prompts_a_step * _GROUP, arguments.max_new_tokens
    records.write(data, records.prompts(arguments.steps * arguments.prompts_a_step))

    def result(name: str, timing: Timing, lengths: list[float]) -> _Result:
        rate = answers / _step_seconds(timing)
        return _Result(name, timing, [rate, rate * float(np.mean(lengths[1:]))])

    if _OURS in arguments.only:
        objective: Document = {"kind": "grpo", "rewards": "rewards:letters", "cut_off_answers": "train"}
        objective |= {"group_size": _GROUP, "max_new_tokens": longest}
        job = _job(data, objective, records.LONGEST_PROMPT, arguments.prompts_a_step)
        timing = measure_job("train", job | {"code": str(Path(__file__).parent)})
        yield result(_OURS, timing, [x["metrics"]["answer_length"] for x in timing.reports])
    settings = {"num_generations": _GROUP, "max_completion_length": longest}
    for name, timing in _trl_runs("grpo", data, answers, settings, arguments):
        yield result(name, timing, [x["completions/mean_length"] for x in timing.reports])


def _print_table(part: str, rates: list[str], results: Iterator[_Result]) -> None:
    columns = [part.upper(), *rates, "first step, s", "whole, s", "peak, GB"]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    found = {}
    for result in results:
        timing = result.timing
        found[result.name] = np.array(
            [*result.rates, timing.steps[0], timing.seconds, timing.peak_bytes / 1e9]
        )
        print(f"| {result.name} | {' | '.join(f'{x:.3g}' for x in found[result.name])} |", flush=True)
    if (ours := found.pop(_OURS, None)) is not None and found:
        theirs, count = np.array([*found.values()]), len(rates)
        ratios = [*ours[:count] / theirs.max(axis=0)[:count], *ours[count:] / theirs.min(axis=0)[count:]]
        print(f"| ours over TRL's best | {' | '.join(f'{x:.2f}' for x in ratios)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, help="a text file. Default: Python's own source")
    parser.add_argument("--trl-python", default=sys.executable, help="a Python that has TRL and PEFT")
    parser.add_argument("--parts", nargs="+", choices=_SETTINGS, default=[*_SETTINGS])
    names = [_OURS, *(name for settings in _SETTINGS.values() for name in settings)]
    parser.add_argument("--only", nargs="+", choices=names, default=_USUAL, help="default: the quickest")
    parser.add_argument("--pairs", type=int, default=48, help="for DPO")
    parser.add_argument("--row-length", type=int, default=1024, help="for DPO: our step has one such row")
    parser.add_argument("--steps", type=int, default=5, help="for GRPO")
    parser.add_argument("--prompts-a-step", type=int, default=2, help="for GRPO")
    parser.add_argument("--max-new-tokens", type=int, default=64, help="for GRPO")
    arguments = parser.parse_args()
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        if "dpo" in arguments.parts:
            _print_table("dpo", ["pairs/s"], dpo(Path(folder, "pairs.jsonl"), arguments))
        if "grpo" in arguments.parts:
            _print_table(
                "grpo", ["answers/s", "their tokens/s"], grpo(Path(folder, "prompts.jsonl"), arguments)
            )


if __name__ == "__main__":
    main()
