"""The same sweep under Ray Tune, whose trials run our step and our loop on our batches.

Its scheduler is ASHA, with our rungs and our factor. That never pauses a trial, so only a trial that reaches
the last step saves anything. At its defaults, each trial has a new actor, which imports JAX and compiles.
At its best, actors are reused, share JAX's compile cache, and keep the data, the starting weights and the
compiled programs from trial to trial, with the rate as an input.
"""

import contextlib
import functools
import io
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.sweep_speed.result import RATE, Result
from meshwright.spec import JobSpec, ResolvedJob, apply_overrides, parse_job, resolve, resolve_resources


def measure(
    spec: JobSpec, rates: Sequence[float], first_rung: int, factor: int, folder: Path, at_best: bool
) -> Result:
    """This process has joined Ray."""
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler

    began = time.monotonic()
    settings = {"job": json.dumps(spec.given()), "cache": str(folder / "compiled") if at_best else None}
    scheduler = ASHAScheduler("step", max_t=spec.steps, grace_period=first_rung, reduction_factor=factor)
    tuner = tune.Tuner(
        trial,
        param_space=settings | {"rate": tune.grid_search(rates)},
        tune_config=tune.TuneConfig(metric="best", mode="min", scheduler=scheduler, reuse_actors=at_best),
        run_config=tune.RunConfig(storage_path=str(folder), verbose=0),
    )
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a banner even with `verbose=0`.
        trials = tuner.fit()
    seconds = time.monotonic() - began
    if trials.errors:
        raise SystemExit(f"A trial of Ray Tune has failed: {trials.errors[0]}")
    losses = {}
    for result in (trials[index] for index in range(len(trials))):
        rows = map(json.loads, Path(result.path, "result.json").read_text().splitlines())
        losses[(result.config or {})["rate"]] = {row["step"]: row["eval_loss"] for row in rows}
    return Result(seconds, losses)


def trial(config: dict[str, Any]) -> None:
    import jax
    import numpy as np
    from ray import tune

    from meshwright.data.skip_steps import Positions
    from meshwright.training.loop import run_steps
    from meshwright.training.numbers import Numbers
    from meshwright.training.save_and_stop import Requests

    program, feed, evaluator, weights = _set_up(config["job"], config["cache"])
    spec = _resolved(config["job"], {RATE: config["rate"]})
    training, best = spec.training, float("inf")
    program.numbers = Numbers.of(spec).place(program.layout.sharding())

    def is_due(step: int) -> bool:
        return step % (training.eval_every_steps or spec.steps) == 0 or step == spec.steps

    positions = Positions(0, 0, training.batch_size)
    batches = feed.for_training(training.seed, positions, spec.steps, program.batch_sharding)
    state = jax.device_put(jax.tree.map(np.copy, weights), program.states.shardings)
    with contextlib.closing(batches), tempfile.TemporaryDirectory() as folder:
        for done in run_steps(program, state, batches, is_due, Requests):
            if done.state:
                loss, saved = evaluator(done.state)["eval_loss"], None
                if done.step == spec.steps:
                    np.savez(Path(folder, "state"), **done.state)
                    saved = tune.Checkpoint.from_directory(folder)
                best = min(best, loss)
                tune.report({"step": done.step, "eval_loss": loss, "best": best}, checkpoint=saved)


@functools.cache
def _set_up(job: str, cache: str | None) -> tuple[Any, ...]:
    """All that the trials of one actor share."""
    import jax

    from meshwright.data import open_splits
    from meshwright.hardware.allocator import keep_freed_memory
    from meshwright.sharding import make_mesh
    from meshwright.training.held_out import evaluator_for
    from meshwright.training.loading import load_feeds
    from meshwright.training.program import Program

    keep_freed_memory()
    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    spec = _resolved(job, {})
    program, splits = Program(spec, make_mesh(**spec.mesh.all_sizes)), open_splits(spec)
    feed, held_out = load_feeds(spec, program.task, splits)
    return program, feed, evaluator_for(program, splits, held_out), jax.device_get(program.init())


def _resolved(job: str, overrides: dict[str, Any]) -> ResolvedJob:
    return resolve(resolve_resources(parse_job(apply_overrides(json.loads(job), overrides))))
