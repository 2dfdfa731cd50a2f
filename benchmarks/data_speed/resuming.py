"""The time from opening the data to the first step after a checkpoint, early in a run and late."""

import shutil
import statistics
import time
from pathlib import Path

import jax

from meshwright.checkpoint import Saver
from meshwright.data import fingerprint_of, open_splits
from meshwright.events import Event, Step
from meshwright.sharding import make_mesh
from meshwright.spec import JobSpec, resolve
from meshwright.training.program import Program
from meshwright.training.run import run_attempt
from meshwright.worker.prepare import checkpoint_directory, prepare

STEPS = (10, 1_000_000)
_ROUNDS = 5


def compare_resumes(spec: JobSpec, folder: Path) -> None:
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    spec = spec.replace("checkpoint", directory=str(folder / "run")).replace("optimizer", decay_steps=10**7)
    rounds = [[_resume(spec, step) for step in STEPS] for _ in range(_ROUNDS + 1)][1:]
    for step, seconds in zip(STEPS, zip(*rounds, strict=True), strict=True):
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"Resuming at step {step:,}: {statistics.median(seconds):.2f} s ({spread}).")


def _resume(spec: JobSpec, step: int) -> float:
    spec = resolve(spec.replace("training", steps=step + 1))
    program, directory = Program(spec, make_mesh(devices=jax.devices()[:1])), checkpoint_directory(spec)
    state = program.init()
    saver = Saver(directory.claim(), spec, fingerprint_of(open_splits(spec)), lambda _: None)
    saver.save(step, step * spec.training.batch_size, state | {"step": state["step"] + step})
    saver.wait()
    times, start = {}, time.perf_counter()

    def hear(event: Event) -> None:
        if isinstance(event, Step):
            times[event.step] = time.perf_counter() - start

    splits = open_splits(spec)
    run_attempt(program, splits, directory.claim(), prepare(spec, splits, None).start, hear, lambda: False)
    shutil.rmtree(str(directory.path))
    return times[step + 1]
