"""LoRA on SmolLM2-135M-Instruct beside TRL, on this machine's CPU: whole commands, measured from outside.

Every command starts with empty caches, but for the model's files. A run of one epoch gives the whole
command's time, and a run of two gives the steady speed and the peak memory.
"""

import argparse
import functools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub

from benchmarks.data_speed.preparing import read_corpus
from benchmarks.fine_tuning.chats import MODEL, write_chats
from benchmarks.fine_tuning.timing import Timing, measure, measure_job
from benchmarks.machine import describe_machine
from benchmarks.planned_jobs.command import Document, run
from benchmarks.step_speed.runner import KEEPS_MEMORY
from meshwright.launch.child import with_huge_pages

_RANK, _ROWS, _LENGTH, _RATE = 8, 2, 1024, 2e-4


def our_job(chats: Path, precision: str, epochs: int) -> Document:
    return {
        "model": {"pretrained": MODEL, "lora": {"rank": _RANK, "alpha": 2 * _RANK}},
        "data": {"train": str(chats), "sequence_length": _LENGTH},
        "training": {"epochs": epochs, "batch_size": _ROWS, "log_every_steps": 1, "precision": precision},
        "optimizer": {"learning_rate": _RATE},
        "resources": {"accelerator": "cpu", "devices_per_host": 1},
    }


def ours(command: str, chats: Path, precision: str, epochs: int) -> Timing:
    return measure_job(command, our_job(chats, precision, epochs))


def trl(
    python: str, settings: dict[str, Any], variables: dict[str, str], chats: Path, precision: str, epochs: int
) -> Timing:
    common = {"gradient_checkpointing": False, "learning_rate": _RATE, "max_length": _LENGTH}
    with tempfile.TemporaryDirectory() as folder:
        given = json.dumps(common | settings | {"num_train_epochs": epochs, "bf16": precision == "bf16"})
        command = [python, "-m", f"{__package__}.trl_command", MODEL, str(chats), folder, str(_RANK), given]
        return measure(command, variables | {"TORCHINDUCTOR_CACHE_DIR": folder})


def contestants(python: str, chats_a_step: int) -> dict[str, Callable[[Path, str, int], Timing]]:
    """Each of TRL's settings has about as many tokens in a step as our job."""
    singly = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": chats_a_step}
    packed = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": _ROWS, "packing": True}
    padded = {"per_device_train_batch_size": chats_a_step, "gradient_checkpointing": True}
    huge_pages = with_huge_pages({})
    settings: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
        "one chat at a time": (singly, {}),
        "one chat at a time, tuned allocator": (singly, huge_pages | KEEPS_MEMORY),
        "one chat at a time, gradient checkpointing": (singly | {"gradient_checkpointing": True}, {}),
        "one chat at a time, compiled": (singly | {"torch_compile": True}, huge_pages | KEEPS_MEMORY),
        "packed, tuned allocator": (packed, huge_pages | KEEPS_MEMORY),
        "padded, as by default": (padded, {}),
    }
    own = {f"meshwright {name}": functools.partial(ours, name) for name in ("train", "run")}
    peers = {f"TRL, {name}": functools.partial(trl, python, *x) for name, x in settings.items()}
    return {**own, **peers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, help="a text file. Default: Python's own source")
    parser.add_argument("--trl-python", default=sys.executable, help="a Python that has TRL and PEFT")
    parser.add_argument("--chats", type=int, default=40)
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--only", nargs="+", default=[""], help="the contestants whose names end so")
    arguments = parser.parse_args()
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        write_chats(chats := Path(folder, "chats.jsonl"), read_corpus(arguments.corpus), arguments.chats)
        job = our_job(chats, arguments.precision, 1)
        data, plan = run("data", job)[0], run("plan", job)[-1]
        print(
            f"{data['tokens']:,} tokens, of which {data['trained_tokens'] / data['tokens']:.0%} are trained."
        )
        print(f"The plan has {plan['peak_bytes'] / 1e9:.2f} GB.\n")
        print("| | a pass, s | first step, s | whole, s | peak, GB | largest process, GB | last loss |")
        print("|---|---|---|---|---|---|---|")
        chats_a_step = round(_ROWS * _LENGTH * arguments.chats / data["tokens"])
        for name, contestant in contestants(arguments.trl_python, chats_a_step).items():
            if name.endswith(tuple(arguments.only)):
                once, twice = (contestant(chats, arguments.precision, epochs) for epochs in (1, 2))
                seconds = twice.seconds_a_pass(), once.steps[0], once.seconds
                others = twice.peak_bytes / 1e9, twice.largest_process_bytes / 1e9, twice.reports[-1]["loss"]
                cells = [name, *(f"{x:.1f}" for x in seconds), *(f"{x:.2f}" for x in others)]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
