"""Whether GRPO and DPO learn to sort five letters, judged on prompts that no job trains on.

For each seed, a tiny model gets a supervised start on answers that are mostly in the wrong direction.
A GRPO job and a DPO job both go on from there.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.machine import describe_machine
from benchmarks.planned_jobs.command import Document
from benchmarks.post_training.records import Record, write
from meshwright.events import Failed, Step
from meshwright.inference.decoding import Generator, Sampling
from meshwright.inference.generate import prompt_tokens, sampling_mesh
from meshwright.inference.load import SavedModel, with_model
from meshwright.inference.placement import target_for
from meshwright.launch.local import LocalRun
from meshwright.spec import parse_job

_TRAINED, _HELD_OUT, _LONGEST = 8000, 500, 6
_START_STEPS, _GRPO_STEPS, _DPO_STEPS = 1000, 60, 100
_RIGHT_AT_START = 0.25
_LETTERS = "abcdefghijkl"
_END = "<|endoftext|>"
"""The `bytes` tokenizer has no end token of its own."""


def _sorted(letters: str) -> str:
    return "".join(sorted(letters))


def _questions(draw: random.Random) -> tuple[list[str], list[str]]:
    """Those to train on, and those held out. The two have no solution in common."""
    drawn = ["".join(draw.sample(_LETTERS, 5)) for _ in range(2 * _TRAINED)]
    solutions = sorted({_sorted(letters) for letters in drawn})
    held_out = set(draw.sample(solutions, len(solutions) // 10))
    trained = [letters for letters in drawn if _sorted(letters) not in held_out]
    return trained[:_TRAINED], [letters for letters in drawn if _sorted(letters) in held_out][:_HELD_OUT]


def _pair(letters: str, draw: random.Random) -> Record:
    """The rejected answer is as long as the chosen one, and in order too, but has one wrong letter."""
    wrong = letters[1:] + draw.choice([x for x in _LETTERS if x not in letters])
    return {"prompt": f"{letters}=", "chosen": _sorted(letters), "rejected": _sorted(wrong)}


def _train(folder: Path, name: str, seed: int, job: Document) -> Step:
    """Returns the last step. All but the job called `start` begin from that one's weights."""
    start = {} if name == "start" else {"start_from": {"path": f"{folder}/start", "weights_only": True}}
    job = job | {
        "data": job["data"] | {"cache": f"{folder}/cache"},
        "training": job["training"] | {"seed": seed, "precision": "f32"},
        "checkpoint": {"directory": f"{folder}/{name}", **start},
        "resources": {"accelerator": "cpu", "devices_per_host": 1},
    }
    events = [*LocalRun(parse_job(job), f"{folder.parent}/compiled").events()]
    if isinstance(events[-1], Failed):
        raise RuntimeError(events[-1].message)
    return [event for event in events if isinstance(event, Step)][-1]


def _success(directory: Path, questions: list[str]) -> list[float]:
    """The share of answers that are the sorted letters and the end token: greedy, and sampled."""

    def share(saved: SavedModel, temperature: float) -> float:
        mesh, sampling = sampling_mesh(saved.spec), Sampling(_LONGEST, temperature)
        model, prompts = saved.on(mesh), [prompt_tokens(saved, f"{x}=", None, raw=True) for x in questions]
        generate = Generator(model, target_for(mesh, "f32"), sampling, 100, _LONGEST, saved.end_tokens)
        solutions = ([*_sorted(letters).encode(), saved.tokenizer.id_of(_END)] for letters in questions)
        return sum(x == y for x, y in zip(generate(model, prompts), solutions, strict=True)) / len(questions)

    return with_model(str(directory), lambda saved: [share(saved, 0.0), share(saved, 1.0)], print)


def _start(folder: Path, trained: list[str], draw: random.Random) -> Document:
    records = [
        {
            "prompt": f"{letters}=",
            "completion": _sorted(letters)[:: 1 if draw.random() < _RIGHT_AT_START else -1],
        }
        for letters in trained
    ]
    return {
        "model": {"layers": 2, "width": 64, "heads": 4, "mlp_width": 128},
        "data": {"train": write(folder / "solved.jsonl", records), "sequence_length": 48}
        | {"added_tokens": [_END]},
        "training": {"steps": _START_STEPS, "batch_size": 16},
        "optimizer": {"learning_rate": 4e-3, "warmup_steps": 10},
    }


def _grpo(folder: Path, trained: list[str]) -> Document:
    records = [{"prompt": f"{letters}=", "solution": _sorted(letters)} for letters in trained]
    return {
        "code": str(Path(__file__).parent),
        "objective": {"kind": "grpo", "rewards": "rewards:exact", "max_new_tokens": _LONGEST},
        "data": {"train": write(folder / "prompts.jsonl", records), "sequence_length": _LONGEST},
        "training": {"steps": _GRPO_STEPS, "batch_size": 32},
        "optimizer": {"learning_rate": 2e-4, "warmup_steps": 5},
    }


def _dpo(folder: Path, trained: list[str], held_out: list[str], draw: random.Random) -> Document:
    files: dict[str, Any] = {
        name: write(folder / f"{name}-pairs.jsonl", [_pair(letters, draw) for letters in questions])
        for name, questions in (("train", trained), ("eval", held_out))
    }
    return {
        "objective": {"kind": "dpo"},
        "data": files | {"sequence_length": 72},
        "training": {"steps": _DPO_STEPS, "batch_size": 8},
        "optimizer": {"learning_rate": 5e-4, "warmup_steps": 10},
    }


def _figures(folder: Path, seed: int) -> list[float]:
    folder.mkdir()
    trained, held_out = _questions(draw := random.Random(seed))
    _train(folder, "start", seed, _start(folder, trained, draw))
    _train(folder, "grpo", seed, _grpo(folder, trained))
    last = _train(folder, "dpo", seed, _dpo(folder, trained, held_out, draw))
    before, after = (_success(folder / name, held_out) for name in ("start", "grpo"))
    return [*before, *after, last.metrics["eval_accuracy"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds, has_missed = parser.parse_args().seeds, False
    print(describe_machine())
    print("| seed | at the start: greedy | sampled | after GRPO: greedy | sampled | after DPO: accuracy |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            figures = _figures(Path(folder, str(seed)), seed)
            print(f"| {seed} | {' | '.join(f'{x:.1%}' for x in figures)} |", flush=True)
            has_missed |= max(figures[:2]) >= 0.3 or min(figures[2:]) <= 0.8
    if has_missed:
        print("A start is not under 30%, or a result is not over 80%.", file=sys.stderr)
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
