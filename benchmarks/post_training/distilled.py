"""Whether a distilled student beats the same student trained on the text alone, in held-out plain loss.

Each way gets the learning rate that is best on the validation text with the seed 0. The result is the loss on
the test text with other seeds. The teacher is trained on the students' text, and sees no other.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.data_speed.preparing import read_corpus
from benchmarks.machine import describe_machine
from benchmarks.planned_jobs.command import Document
from meshwright.events import Failed, Step
from meshwright.launch.local import LocalRun
from meshwright.spec import parse_job

_MOST_CHARACTERS = 1_200_000
_RATES = (0.004, 0.008, 0.016, 0.032)
_TEACHER = {"layers": 2, "width": 96, "heads": 4, "mlp_width": 256}
_STUDENT = {"layers": 2, "width": 48, "heads": 4, "mlp_width": 128}


def _write_texts(folder: Path, text: str) -> None:
    held_out = len(text) // 40
    (folder / "train.txt").write_text(text[: -2 * held_out])
    (folder / "validation.txt").write_text(text[-2 * held_out : -held_out])
    (folder / "test.txt").write_text(text[-held_out:])


def _train(
    folder: Path, name: str, model: Document, training: Document, rate: float, objective: Document
) -> tuple[float, float]:
    """The plain loss after the last step, on the validation text and on the test text."""
    held_out = [f"{folder}/{part}.txt" for part in ("validation", "test")]
    data = {"train": f"{folder}/train.txt", "eval": held_out, "cache": f"{folder}/cache"}
    job = {
        "model": model,
        "objective": objective,
        "data": data | {"sequence_length": 64},
        "training": training | {"precision": "f32", "eval_every_steps": training["steps"]},
        "optimizer": {"learning_rate": rate, "warmup_fraction": 0.1},
        "checkpoint": {"directory": f"{folder}/{name}"},
        "resources": {"accelerator": "cpu", "devices_per_host": 1},
    }
    events = [*LocalRun(parse_job(job), f"{folder}/compiled").events()]
    if isinstance(events[-1], Failed):
        raise RuntimeError(events[-1].message)
    metrics = [event for event in events if isinstance(event, Step)][-1].metrics
    plain = "eval_next_token_loss" if objective else "eval_loss"
    return metrics[f"{plain}.validation"], metrics[f"{plain}.test"]


def _students(folder: Path, seed: int, rates: list[float]) -> list[tuple[float, float]]:
    """On the text alone, and distilled. With one seed, both have the same first weights and batches."""
    objectives: list[Document] = [{}, {"kind": "distill", "teacher": f"{folder}/teacher"}]
    training = {"steps": 600, "batch_size": 8, "seed": seed}
    return [
        _train(folder, f"student-{way}-{seed}-{rate}", _STUDENT, training, rate, objective)
        for way, (rate, objective) in enumerate(zip(rates, objectives, strict=True))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, help="a text file. Default: Python's own source")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as name:
        _write_texts(folder := Path(name), read_corpus(arguments.corpus)[:_MOST_CHARACTERS])
        losses = _train(folder, "teacher", _TEACHER, {"steps": 1500, "batch_size": 16}, 0.005, {})
        print(
            f"The teacher's loss is {losses[0]:.4f} on the validation text, and {losses[1]:.4f} on the test."
        )

        print("\n| learning rate | validation loss: text alone | distilled |\n|---|---|---|")
        tried = {}
        for rate in _RATES:
            alone, distilled = tried[rate] = [loss for loss, _ in _students(folder, 0, [rate, rate])]
            print(f"| {rate} | {alone:.4f} | {distilled:.4f} |", flush=True)
        best = [min(_RATES, key=lambda rate: tried[rate][way]) for way in range(2)]
        if set(best) & {_RATES[0], _RATES[-1]}:
            print("A best rate is at an end of those tried, so a better one may lie beyond.", file=sys.stderr)

        print(f"\n| seed | test loss: text alone, at {best[0]} | distilled, at {best[1]} |\n|---|---|---|")
        has_lost = False
        for seed in arguments.seeds:
            alone, distilled = (loss for _, loss in _students(folder, seed, best))
            print(f"| {seed} | {alone:.4f} | {distilled:.4f} |", flush=True)
            has_lost |= not distilled < alone
    if has_lost:
        print("With some seed, the distilled student is no better.", file=sys.stderr)
    return int(has_lost)


if __name__ == "__main__":
    sys.exit(main())
