"""Flips one bit at a time in a job's checkpoint directory, and checks the state that a worker starts with.

python -m benchmarks.flipped_bits --flips 200 --seed 0
"""

import argparse
import collections
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from meshwright.checkpoint import Saver
from meshwright.data import fingerprint_of, open_splits
from meshwright.data.skip_steps import Positions
from meshwright.events import Event, Notice
from meshwright.sharding import make_mesh
from meshwright.spec import parse_job, resolve, resolve_resources
from meshwright.storage import CheckpointDirectory
from meshwright.storage.checkpoint import STEPS
from meshwright.training.initial_state import starting_state
from meshwright.training.loading import load_feeds
from meshwright.training.loop import run_steps
from meshwright.training.program import Program
from meshwright.training.save_and_stop import Requests
from meshwright.worker.prepare import prepare

DEVICES = 4


class Trial(NamedTuple):
    kind: str
    outcome: str
    """`set aside`: the checkpoint before, with a notice. `unharmed`: the newest. Anything else is `WRONG`."""


def tiny_program(folder: Path) -> Program:
    document = {
        "model": {"layers": 2, "width": 32, "heads": 4, "mlp_width": 48, "vocab_size": 257},
        "data": {"train": "builtin:random", "sequence_length": 16, "cache": str(folder / "cache")},
        "training": {"steps": 2, "precision": "f32"},
        "parallelism": {"mesh": {"fsdp": DEVICES}},
        "resources": {"accelerator": "cpu"},
        "checkpoint": {"directory": str(folder / "run")},
    }
    spec = resolve(resolve_resources(parse_job(document)))
    return Program(spec, make_mesh(fsdp=DEVICES, devices=jax.devices()[:DEVICES]))


def trials(program: Program, flips: int, seed: int) -> Iterator[Trial]:
    """The flips go to each kind of file in turn."""
    spec, splits, draw = program.spec, open_splits(program.spec), random.Random(seed)
    assert spec.checkpoint.directory is not None
    directory = CheckpointDirectory(spec.checkpoint.directory)
    expected = _train(program, directory)
    attempt = Path(spec.checkpoint.directory, "attempt-000001")
    kinds = collections.defaultdict(list)
    for path in sorted([*attempt.iterdir(), *(attempt / "step-000000002").rglob("*")]):
        if path.is_file() and path.stat().st_size:
            kinds["data" if path.name[0].isdigit() else path.name].append(path)
    for flip in range(flips):
        kind = sorted(kinds)[flip % len(kinds)]
        path = draw.choice(kinds[kind])
        whole = path.read_bytes()
        flipped = bytearray(whole)
        flipped[draw.randrange(len(whole))] ^= 1 << draw.randrange(8)
        path.write_bytes(flipped)

        events: list[Event] = []
        start, claim = prepare(spec, splits, None).start, directory.claim()
        state, start = starting_state(program, claim, start, events.append)
        assert start is not None
        step, position = start.step, start.checkpoint.manifest().data_position
        was_told = any(isinstance(event, Notice) and "set aside" in event.text for event in events)
        is_right = _contents(state) == expected.get(step) and position == step * spec.training.batch_size
        yield Trial(
            kind,
            "WRONG" if not is_right or was_told != (step == 1) else "set aside" if was_told else "unharmed",
        )

        path.write_bytes(whole)
        shutil.rmtree(str(claim.path))


def _train(program: Program, directory: CheckpointDirectory) -> dict[int, dict[str, bytes]]:
    """Saves each step, and returns the states as they were on the devices."""
    spec, splits, states = program.spec, open_splits(program.spec), {}
    (claim := directory.claim()).start_from(None)
    saver = Saver(claim, spec, fingerprint_of(splits), lambda _: None, (), lambda: {STEPS: b"{}\n" * 50})
    positions = Positions(0, 0, spec.training.batch_size)
    batches = load_feeds(spec, program.task, splits)[0].for_training(0, positions, 2, program.batch_sharding)
    for done in run_steps(program, program.init(), batches, lambda _: True, Requests):
        assert done.state is not None
        states[done.step] = _contents(done.state)
        saver.save(done.step, positions.after(done.step), done.state)
    saver.wait()
    return states


def _contents(state: dict[str, jax.Array]) -> dict[str, bytes]:
    return {name: np.asarray(array).tobytes() for name, array in state.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flips", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", DEVICES)
    with tempfile.TemporaryDirectory() as folder:
        counts = collections.Counter(trials(tiny_program(Path(folder)), arguments.flips, arguments.seed))
    for trial, count in sorted(counts.items()):
        print(f"{trial.kind:20} {trial.outcome:10} {count}")
    sys.exit(any(trial.outcome == "WRONG" for trial in counts))


if __name__ == "__main__":
    main()
