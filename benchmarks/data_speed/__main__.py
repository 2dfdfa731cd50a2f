"""Preparing JSON Lines beside the tokenizer library alone, starting from the cache, and resuming late."""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import tokenizers

from benchmarks.data_speed.preparing import job_for, prepare, read_corpus
from meshwright.hub.pretrained import open_tokenizer
from meshwright.spec import JobSpec

_PEER_BATCH = 2000


def write_records(path: Path, text: str, megabytes: int) -> None:
    """Each is a stretch of 500 to 5,500 characters from a random place."""
    draw = random.Random(megabytes)
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            starts = (draw.randrange(len(text) - 5500) for _ in range(100))
            file.writelines(
                json.dumps({"text": text[i : i + draw.randint(500, 5500)]}) + "\n" for i in starts
            )


def library_alone(spec: JobSpec, path: Path) -> tuple[float, float]:
    """The seconds in its batch calls on all cores, and in the whole loop that reads and takes the ids."""
    library: Any = tokenizers.Tokenizer.from_str(open_tokenizer(spec).files["tokenizer.json"].decode())
    encode = library.compile().encode_batch if hasattr(library, "compile") else library.encode_batch_fast
    inside, start = 0.0, time.perf_counter()
    with path.open("rb") as file:
        while texts := [json.loads(line)["text"] for line in file.readlines(3000 * _PEER_BATCH)]:
            before = time.perf_counter()
            encodings = encode(texts, add_special_tokens=False)
            inside += time.perf_counter() - before
            assert all(each.ids for each in encodings)
    return inside, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, help="a text file. Default: Python's own source")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    text = read_corpus(arguments.corpus)
    print(f"tokenizers {tokenizers.__version__}, {psutil.cpu_count()} cores")
    with tempfile.TemporaryDirectory(prefix="data-speed-") as scratch:
        cache, ratios = Path(scratch, "cache"), []
        for megabytes in (arguments.megabytes // 10, arguments.megabytes):
            write_records(path := Path(scratch, f"{megabytes}.jsonl"), text, megabytes)
            spec = job_for(path, arguments.tokenizer, cache)
            for _ in range(arguments.rounds if megabytes == arguments.megabytes else 1):
                shutil.rmtree(cache, ignore_errors=True)
                (inside, loop), (ours, peak) = library_alone(spec, path), prepare(spec)
                ratios.append((inside / ours, loop / ours))
                print(
                    f"{megabytes} MB: ours {ours:.1f} s and {peak / 1e6:.0f} MB; the library's calls "
                    f"{inside:.1f} s, and its whole loop {loop:.1f} s",
                    flush=True,
                )
        calls, loops = (statistics.median(column) for column in zip(*ratios[1:], strict=True))
        print(f"Our speed is {calls:.2f} times that of the calls, and {loops:.2f} times that of the loop.")
        print(f"A second process starts from the cache in {prepare(spec)[0]:.1f} s.")
        from benchmarks.data_speed.resuming import compare_resumes

        compare_resumes(spec, Path(scratch))


if __name__ == "__main__":
    main()
