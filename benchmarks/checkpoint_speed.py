"""Saving and restoring a train state of 1 GB, with our checksums, beside plain Orbax with its defaults."""

import argparse
import collections
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from meshwright.checkpoint import Saver, restore_arrays
from meshwright.hardware.allocator import keep_freed_memory
from meshwright.sharding import make_mesh
from meshwright.spec import ResolvedJob, parse_job, resolve, resolve_resources
from meshwright.storage import CheckpointDirectory
from meshwright.training.program import Program
from meshwright.training.state import State

_JOB = {
    "model": {
        "family": "llama",
        "layers": 10,
        "width": 768,
        "heads": 12,
        "mlp_width": 2048,
        "vocab_size": 8192,
    },
    "data": {"train": "builtin:random", "cache": os.devnull},
    "training": {"steps": 1},
    "resources": {"accelerator": "cpu"},
}
_SAVE_EVERY_SECONDS = 60
_PHASES = ("the loop is blocked", "saving, in all", "restoring")

_Steps = tuple[Callable[[], Any], Callable[[], Any], Callable[[], State]]
"""Beginning a save, seeing it through, and restoring."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    keep_freed_memory()  # As in a worker, and for both.
    spec = resolve(resolve_resources(parse_job(_JOB)))
    program = Program(spec, make_mesh(devices=jax.devices()[:1]))
    state = _trained_looking(program.init())
    seconds: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    for _ in range(1 + arguments.rounds):  # The first compiles the checksums.
        for name, contestant in (("Meshwright", _ours), ("Orbax", _orbax)):
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                times = _time(contestant(Path(folder), spec, state, program.states.abstract), state)
            for phase, taken in zip(_PHASES, times, strict=True):
                seconds[name, phase].append(taken)
    print(f"{sum(array.nbytes for array in state.values()) / 1e9:.2f} GB, Orbax {ocp.__version__}")
    print("| seconds | Meshwright | Orbax | ratio | range over rounds |\n|---|---|---|---|---|")
    for phase in _PHASES:
        ours, theirs = seconds["Meshwright", phase][1:], seconds["Orbax", phase][1:]
        ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        mine, other = statistics.median(ours), statistics.median(theirs)
        print(f"| {phase} | {mine:.2f} | {other:.2f} | {mine / other:.2f} | {spread} |")
    share = statistics.median(seconds["Meshwright", _PHASES[0]][1:]) / _SAVE_EVERY_SECONDS
    print(f"A save every {_SAVE_EVERY_SECONDS} seconds blocks the loop for {share:.2%} of the time.")


def _trained_looking(state: State) -> State:
    """The optimizer starts with zeros, which would be compressed to nothing."""
    keys = iter(jax.random.split(jax.random.key(0), len(state)))
    return {
        name: jax.device_put(jax.random.normal(next(keys), x.shape) / 50, x.sharding) if x.ndim else x
        for name, x in state.items()
    }


def _time(steps: _Steps, state: State) -> tuple[float, float, float]:
    begin, finish, restore = steps
    os.sync()
    began = time.perf_counter()
    begin()
    unblocked = time.perf_counter()
    finish()
    saved = time.perf_counter()
    restored = jax.block_until_ready(restore())
    taken = unblocked - began, saved - began, time.perf_counter() - saved
    if not all((restored[name] == array).all() for name, array in state.items()):
        raise SystemExit("What was restored is not what was saved.")
    return taken


def _ours(folder: Path, spec: ResolvedJob, state: State, like: State) -> _Steps:
    claim = CheckpointDirectory(folder).claim()
    saver = Saver(claim, spec, "", lambda event: None)
    return lambda: saver.save(1, 0, state), saver.wait, lambda: restore_arrays(claim.checkpoint(1), like)


def _orbax(folder: Path, spec: ResolvedJob, state: State, like: State) -> _Steps:
    plain, path = ocp.StandardCheckpointer(), folder / "step"
    return lambda: plain.save(path, state), plain.wait_until_finished, lambda: plain.restore(path, like)


if __name__ == "__main__":
    main()
