"""Preparing chats beside TRL's `SFTTrainer`, with the same file, tokenizer and template.

Run it where TRL is installed, as after `make test-peers`. TRL needs an older tokenizers library than a
new install of Meshwright gets, so `--python` times our side in a second environment too.
"""

import argparse
import collections
import importlib.metadata
import importlib.resources
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.data_speed.preparing import job_for, prepare, read_corpus


def write_chats(path: Path, text: str, count: int) -> None:
    """Each has one to three questions of 50 to 400 characters, and answers of 200 to 1,500."""
    draw = random.Random(count)

    def said(role: str, least: int, most: int) -> dict[str, str]:
        start = draw.randrange(len(text) - most)
        return {"role": role, "content": text[start : start + draw.randint(least, most)].strip() or "?"}

    with path.open("w") as file:
        for _ in range(count):
            turns = [(said("user", 50, 400), said("assistant", 200, 1500)) for _ in range(draw.randint(1, 3))]
            file.write(json.dumps({"messages": [message for turn in turns for message in turn]}) + "\n")


def trl_seconds(path: Path, tokenizer: str, template: str, processes: int | None, scratch: Path) -> float:
    """From the file to a trainer with packed rows and masks. Its imports and its model are not counted."""
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    loaded: Any = transformers.AutoTokenizer.from_pretrained(tokenizer)
    loaded.chat_template = template
    sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 1
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(loaded), **sizes))
    start = time.perf_counter()
    chats = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=str(scratch))
    settings = trl.SFTConfig(
        str(scratch),
        assistant_only_loss=True,
        packing=True,
        max_length=2048,
        dataset_num_proc=processes,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    trl.SFTTrainer(model, settings, train_dataset=chats, processing_class=loaded)
    seconds = time.perf_counter() - start
    shutil.rmtree(scratch)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, help="a text file. Default: Python's own source")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", default="qwen2_5", help="the name of one that TRL ships")
    parser.add_argument("--chats", type=int, default=20_000)
    parser.add_argument("--python", help="that of another environment with Meshwright")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    text = read_corpus(arguments.corpus)
    template = (
        importlib.resources.files("trl") / "chat_templates" / f"{arguments.template}.jinja"
    ).read_text()
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("trl", "tokenizers")))
    with tempfile.TemporaryDirectory(prefix="chat-speed-") as scratch:
        path, cache = Path(scratch, "chats.jsonl"), Path(scratch, "cache")
        write_chats(path, text, arguments.chats)
        spec = job_for(path, arguments.tokenizer, cache, chat_template=template, sequence_length=2048)
        pythons, peaks = [sys.executable, *filter(None, [arguments.python])], {}
        times = collections.defaultdict[str | int | None, list[float]](list)
        for _ in range(arguments.rounds):
            for python in pythons:
                shutil.rmtree(cache, ignore_errors=True)
                seconds, peaks[python] = prepare(spec, python)
                times[python].append(seconds)
            for processes in (None, os.cpu_count()):
                seconds = trl_seconds(path, arguments.tokenizer, template, processes, Path(scratch, "trl"))
                times[processes].append(seconds)
        alone, on_all = (statistics.median(times[processes]) for processes in (None, os.cpu_count()))
        print(f"TRL takes {alone:.1f} s by default, and {on_all:.1f} s with a process for each core.")
        write_chats(path, text, 10 * arguments.chats)
        for python in pythons:
            shutil.rmtree(cache, ignore_errors=True)
            ours, (_, larger) = statistics.median(times[python]), prepare(spec, python)
            print(
                f"Under {python} we take {ours:.1f} s and {peaks[python] / 1e6:.0f} MB. That is "
                f"{alone / ours:.2f} and {on_all / ours:.2f} times those speeds. Ten times the chats take "
                f"{larger / 1e6:.0f} MB."
            )


if __name__ == "__main__":
    main()
