"""How long steps wait for rows from a slow bucket, and how many requests those take. It needs SeaweedFS."""

import argparse
import collections
import json
import math
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.data_speed.proxy import Proxy, Request, delaying
from benchmarks.s3_server import BUCKET, SeaweedFS
from meshwright.data import Batch, open_splits
from meshwright.data.skip_steps import Positions
from meshwright.hub.pretrained import settle_model
from meshwright.hub.tokenizer import byte_tokenizer_files
from meshwright.objectives import load_task
from meshwright.sharding import make_mesh
from meshwright.spec import JobSpec, parse_job, resolve, resolve_resources
from meshwright.training.loading import load_feeds

DEVICES, ROWS_PER_DEVICE = 8, 8
_END, _FIRST_ID, _IDS = 256, 257, 50_000
"""Within a document the ids count up, and begin again after `_IDS`, so any row can be checked by itself."""
_FILE_BYTES = 32 * 10**6
_STEP_SECONDS, _DELAY_SECONDS, _MOST_WAIT = 0.5, 0.05, 0.01


@dataclass(frozen=True)
class Run:
    start_seconds: float
    """From opening the data to the first batch on the devices."""
    waits: list[float]
    """The seconds for each later batch."""
    opening: list[Request]
    requests: list[Request]
    """All that were made once the data was open, for the first batch too."""
    pieces: int

    @property
    def index_requests(self) -> int:
        return sum("/rows/" in request.target for request in self.requests)


def write_corpus(folder: Path, cache: str, size: int, document_tokens: int, length: int) -> JobSpec:
    """Writes `size` bytes of token files. Lengths are log-normal, with a long tail as on the web."""
    draw, spread = np.random.default_rng(0), 1.0
    (corpus := folder / "corpus").mkdir()
    for number, at in enumerate(range(0, size, _FILE_BYTES)):
        count = min(_FILE_BYTES, size - at) // 2
        tokens = np.resize(np.arange(_FIRST_ID, _FIRST_ID + _IDS, dtype="<u2"), count)
        lengths = draw.lognormal(math.log(document_tokens) - spread**2 / 2, spread, count // 2)
        ends = np.cumsum(lengths.astype(np.int64).clip(2))
        tokens[ends[ends < count - 2]] = tokens[-1] = _END
        tokens.tofile(corpus / f"{number}.bin")
    data = {
        "train": str(corpus),
        "cache": cache,
        "tokenizer": str(_write_tokenizer(folder / "tokenizer")),
        "sequence_length": length,
    }
    model = {"layers": 1, "width": 16, "vocab_size": _FIRST_ID + _IDS}
    job = {"model": model, "data": data, "training": {"steps": 1, "batch_size": DEVICES * ROWS_PER_DEVICE}}
    return resolve(settle_model(resolve_resources(parse_job(job)))[0])


def _write_tokenizer(folder: Path) -> Path:
    """All that token files need of one is its end token."""
    description = json.loads(byte_tokenizer_files()["tokenizer.json"])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description["added_tokens"] = [{"id": _END, "content": "<|end|>", "special": True, **flags}]
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    return folder


def count_pieces(batch: Batch) -> int:
    """By the end tokens that the corpus was written with, and not by the index or the segment ids."""
    tokens, targets = np.asarray(batch.tokens), np.asarray(batch.targets)
    is_right = (targets == _END) | (targets == _FIRST_ID + (tokens + 1 - _FIRST_ID) % _IDS)
    is_padding = (tokens == 0) & (targets == 0)
    assert (is_right | is_padding).all(), "a row has tokens that the corpus does not"
    assert not is_padding[:, 0].any(), "a row is empty"
    return int((targets == _END).sum() + (targets[:, -1] > _END).sum())


def take_steps(spec: JobSpec, proxy: Proxy, steps: int, step_seconds: float) -> Run:
    """Gets its batches as a worker does. A pause stands for the step, in which a host would be idle."""
    sharding = NamedSharding(make_mesh(data=DEVICES), PartitionSpec("data"))
    earlier, began = len(proxy.requests()), time.perf_counter()
    feed, _ = load_feeds(spec, load_task(spec), open_splits(spec))
    opening, waits, seen = proxy.requests()[earlier:], [], []
    for batch in feed.for_training(0, Positions(0, 0, spec.training.batch_size), steps, sharding):
        seen.append(jax.block_until_ready(batch))
        waits.append(time.perf_counter() - began)
        time.sleep(step_seconds)
        began = time.perf_counter()
    requests = proxy.requests()[earlier + len(opening) :]
    return Run(waits[0], waits[1:], opening, requests, sum(map(count_pieces, seen)))


def read_in_turn(spec: JobSpec, proxy: Proxy) -> tuple[float, float]:
    """A batch's seconds and requests for each piece, device by device and with no index in memory."""
    splits = open_splits(spec)
    assert splits is not None
    numbers = np.random.default_rng(0).choice(len(splits.train), (DEVICES, ROWS_PER_DEVICE), replace=False)
    earlier, began = len(proxy.requests()), time.perf_counter()
    rows = [row for share in numbers.tolist() for row in splits.train.read(share)]
    seconds, pieces = time.perf_counter() - began, count_pieces(Batch(*zip(*rows, strict=True)))
    return seconds, (len(proxy.requests()) - earlier) / pieces


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--document-tokens", type=int, default=700, help="on average")
    parser.add_argument("--sequence-length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=120)
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    with tempfile.TemporaryDirectory(prefix="bucket-input-") as scratch:
        (store := Path(scratch, "store")).mkdir()
        server = SeaweedFS(store, volume_megabytes=max(arguments.megabytes // 8, 64))
        server.put_in(os.environ)
        server.start()
        try:
            server.wait_until_ready()
            sizes = (arguments.megabytes * 10**6, arguments.document_tokens, arguments.sequence_length)
            open_splits(spec := write_corpus(Path(scratch), f"{BUCKET}/cache", *sizes))
            splits = open_splits(spec)  # The files were too new before for their digests to be remembered.
            print(f"The corpus has {splits and splits.fingerprint}.", flush=True)
            with delaying(os.environ["AWS_ENDPOINT_URL"], _DELAY_SECONDS, Path(scratch, "log")) as proxy:
                os.environ["AWS_ENDPOINT_URL"] = proxy.url
                run = take_steps(spec, proxy, arguments.steps, _STEP_SECONDS)
                in_turn = read_in_turn(spec, proxy)
        finally:
            server.kill()
    return _judge(run, *in_turn)


def _judge(run: Run, seconds_in_turn: float, requests_in_turn: float) -> int:
    share, requests = statistics.fmean(run.waits) / _STEP_SECONDS, len(run.requests)
    busiest = max(collections.Counter(int(each.time) for each in run.opening + run.requests).values())
    print(
        f"Opening takes {len(run.opening)} requests and {sum(x.size for x in run.opening) / 1e6:.1f} MB, and "
        f"the first batch is on the devices after {run.start_seconds:.2f} s.\n"
        f"A later step waits {share:.2%} of {_STEP_SECONDS} s on average, and at most "
        f"{max(run.waits) * 1e3:.1f} ms.\n"
        f"{run.pieces:,} pieces take {requests:,} requests ({requests / run.pieces:.2f} each) and "
        f"{sum(x.size for x in run.requests) / 1e6:.1f} MB, and {run.index_requests} are for the index. "
        f"The busiest second has {busiest:,}.\n"
        f"Read device by device with no index in memory, a batch takes {seconds_in_turn:.2f} s and "
        f"{requests_in_turn:.2f} requests for each piece."
    )
    targets = {
        f"waiting under {_MOST_WAIT:.0%} of a step": share < _MOST_WAIT,
        "at most one request for each piece": 0 < requests <= run.pieces,
        "no request for the index": run.index_requests == 0,
    }
    for target, is_met in targets.items():
        print(f"{'Met' if is_met else 'MISSED'}: {target}.")
    return int(not all(targets.values()))


if __name__ == "__main__":
    sys.exit(main())
