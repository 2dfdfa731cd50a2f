"""A sweep on a real service, Ray and workers."""

import contextlib
import json
import os
from unittest import mock

import pytest

from meshwright.data import open_splits
from meshwright.spec import apply_overrides, parse_job, resolve, resolve_resources
from meshwright.training.held_out import evaluator_for
from meshwright.training.loading import load_feeds
from meshwright.training.loop import run_steps
from meshwright.training.numbers import Numbers
from meshwright.training.save_and_stop import Requests
from meshwright_service.cluster.embedded import EmbeddedRay
from tests.end_to_end.processes import Serve, one_cluster_at_a_time, write_job
from tests.service.command_line import meshwright
from tests.service.fakes import document, wait_for
from tests.trainer.jobs import batches_for, program_for

pytestmark = [pytest.mark.processes, pytest.mark.slow, one_cluster_at_a_time]

RATE, STEPS, EVERY = "optimizer.learning_rate", 90, 10


def full_grid(job, rates):
    """For each rate, the evaluation loss by step of a run that is never paused, made in this process."""
    specs = [resolve(resolve_resources(parse_job(apply_overrides(job, {RATE: rate})))) for rate in rates]
    program, splits = program_for(specs[0]), open_splits(specs[0])
    evaluate = evaluator_for(program, splits, load_feeds(specs[0], program.task, splits)[1])
    batches, start, losses = list(batches_for(program)), program.init(), {}
    for rate, spec in zip(rates, specs, strict=True):
        program.numbers = Numbers.of(spec).place(program.layout.sharding())
        state = {name: array.copy() for name, array in start.items()}
        steps = run_steps(program, state, batches, lambda step: step % EVERY == 0, Requests)
        losses[rate] = {done.step: evaluate(done.state)["eval_loss"] for done in steps if done.state}
    return losses


def test_16_rates_compile_once_and_halving_finds_the_best_through_a_killed_service(tmp_path):
    job = document(
        data={"eval_fraction": 0.0005, "cache": str(tmp_path / "data")},
        training={
            "steps": STEPS,
            "batch_size": 8,
            "eval_every_steps": EVERY,
            "log_every_steps": 1,
            "precision": "f32",
        },
        resources={"accelerator": "cpu", "hosts": 1, "devices_per_host": 1},
    )
    variables = {"JAX_LOG_COMPILES": "1", "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}
    with mock.patch.dict(os.environ, variables), contextlib.closing(EmbeddedRay(2, False)) as ray:
        flags = ("--ray-address", ray.address())
        with Serve(tmp_path, *flags) as serve:
            over = ("--over", f"{RATE}=log:1e-5..1:16", "--halving", "--json")
            made = meshwright("sweep", write_job(tmp_path, job), *over, MESHWRIGHT_HOME=tmp_path)
            sweep = serve.client.sweep(json.loads(made.stdout)["id"])
            wait_for(lambda: sum(run.job.step > 0 for run in sweep.status().runs) >= 6, seconds=400)
            assert not sweep.status().ended
            serve.process.kill()
        with Serve(tmp_path, *flags) as serve:
            status = serve.client.sweep(sweep.id).wait(400)
            runs = {run.values[RATE]: serve.client.job(run.job.id) for run in status.runs}
            rows = {rate: run.metrics() for rate, run in runs.items()}
            lines = [line.text for run in runs.values() for line in run.logs()]

    assert [run.job.state for run in status.runs] == ["succeeded"] * 2 + ["stopped"] * 14
    for program in ("step", "evaluate"):
        assert sum(f"Compiling jit({program})" in line for line in lines) == 1
    assert sum(map(len, rows.values())) == 2 * 90 + 4 * 30 + 10 * 10 <= 0.4 * 16 * STEPS
    rates = sorted(runs)
    grid = full_grid(job, rates)
    best = min(rates, key=lambda rate: min(grid[rate].values()))
    assert abs(rates.index(status.best.values[RATE]) - rates.index(best)) <= 1
    for rate in rates:
        assert [row.step for row in rows[rate]] == list(range(1, len(rows[rate]) + 1))
        losses = {row.step: row.eval_loss for row in rows[rate] if row.step % EVERY == 0}
        assert losses == {step: grid[rate][step] for step in losses}
