"""SmolLM2's held-out loss with `nf4`, beside transformers with bitsandbytes, and after an epoch of LoRA.

Run it where bitsandbytes is installed, as after `make test-peers`.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.data_speed.preparing import job_for, read_corpus
from benchmarks.fine_tuning.chats import MODEL, write_chats
from meshwright.data import Batch, open_splits
from meshwright.events import Evaluated, Failed, Saved, Step
from meshwright.launch.local import LocalRun
from meshwright.spec import parse_job

_LENGTH, _RANK = 1024, 8


def their_loss(rows: list[Batch], **options: Any) -> float:
    """Each chat goes through the model by itself."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **options)
    total = 0.0
    for row in rows:
        for chat in (row.segment_ids == number for number in np.unique(row.segment_ids) if number):
            tokens, targets, weights = (torch.tensor(x[chat]) for x in (row.tokens, row.targets, row.weights))
            with torch.no_grad():
                logits = model(tokens[None].long()).logits[0]
            total += float(
                torch.nn.functional.cross_entropy(logits, targets.long(), reduction="none") @ weights
            )
    return total / sum(float(row.weights.sum()) for row in rows)


def train(folder: Path) -> None:
    job = {
        "model": {"pretrained": MODEL, "lora": {"rank": _RANK, "base": "nf4"}},
        "data": {"train": f"{folder}/train.jsonl", "eval": f"{folder}/test.jsonl", "cache": f"{folder}/cache"}
        | {"sequence_length": _LENGTH},
        "training": {"epochs": 1, "batch_size": 2, "precision": "f32"},
        "optimizer": {"learning_rate": 1e-3},
        "checkpoint": {"directory": f"{folder}/run"},
    }
    for event in LocalRun(parse_job(job), f"{folder}/compiled").events():
        match event:
            case Evaluated():
                print(f"Meshwright, nf4, before training: {event.eval_loss:.4f}")
            case Step(eval_loss=float(loss)):
                print(f"Meshwright, nf4, after {event.step} steps: {loss:.4f}")
            case Saved():
                print(f"Its checkpoint takes {event.bytes / 1e6:.1f} MB without the base.")
            case Failed():
                raise RuntimeError(event.message)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, help="a text file. Default: Python's own source")
    text = read_corpus(parser.parse_args().corpus)
    with tempfile.TemporaryDirectory() as name:
        folder, half = Path(name), len(text) // 2
        write_chats(folder / "train.jsonl", text[:half], 20)
        write_chats(folder / "test.jsonl", text[half:], 20, seed=1)
        splits = open_splits(job_for(folder / "test.jsonl", MODEL, folder / "cache", sequence_length=_LENGTH))
        assert splits is not None
        rows = splits.train.read(range(len(splits.train)))
        print(f"transformers, f32: {their_loss(rows):.4f}")
        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        quantized = their_loss(rows, quantization_config=nf4, device_map="cpu")
        print(f"transformers, bitsandbytes nf4: {quantized:.4f}")
        train(folder)


if __name__ == "__main__":
    main()
