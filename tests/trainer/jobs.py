"""A tiny job with awkward sizes, and ways to run it in this process."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import pytest

from meshwright.data import open_splits
from meshwright.data.skip_steps import Positions
from meshwright.events import Step
from meshwright.sharding import make_mesh
from meshwright.spec import apply_overrides, parse_job, resolve, resolve_resources
from meshwright.training.loading import load_feeds
from meshwright.training.loop import run_steps
from meshwright.training.program import Program
from meshwright.training.run import run_attempt
from meshwright.training.save_and_stop import Requests
from meshwright.worker.prepare import checkpoint_directory, prepare

SCRATCH = Path(os.environ["MESHWRIGHT_TEST_SCRATCH"])

MODES = ("auto", "explicit", "manual")
every_mode = pytest.mark.parametrize("mode", MODES)


RARELY = (pytest.mark.slow, pytest.mark.exhaustive)


def one_of_every_mode(usual):
    """Every mode, of which all but one are `exhaustive`."""
    return pytest.mark.parametrize(
        "mode", [pytest.param(x, marks=() if x == usual else RARELY) for x in MODES]
    )


def each_in_every_mode(argument, names):
    """Each name in one mode, taken in turn, is not `exhaustive`."""
    cases = [
        pytest.param(name, mode, marks=() if mode == MODES[index % len(MODES)] else RARELY)
        for index, name in enumerate(names)
        for mode in MODES
    ]
    return pytest.mark.parametrize((argument, "mode"), cases)


def text_files():
    """Forty documents of uneven length, some shorter than a row. An epoch is about 10 steps."""
    folder = SCRATCH / f"text-{os.getpid()}"
    if not folder.exists():
        folder.mkdir()
        words = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "then", "sleeps"]
        for number in range(40):
            text = " ".join(words[(number + i * i) % len(words)] for i in range(1 + number * 7 % 19))
            (folder / f"{number:02d}.txt").write_text(text)
    return folder


def tiny_document(overrides=None):
    """The vocabulary is odd, and there are fewer KV heads than four tensor shards."""
    document = {
        "model": {"layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "mlp_width": 48, "vocab_size": 257},
        "data": {"train": str(text_files()), "sequence_length": 23, "cache": str(SCRATCH / "data")},
        "training": {"steps": 20, "batch_size": 8, "precision": "f32", "log_every_steps": 1},
        "optimizer": {"learning_rate": 3e-3, "warmup_steps": 3, "decay_steps": 40},
        "resources": {"accelerator": "cpu"},
    }
    return apply_overrides(document, overrides or {})


def tiny_job(overrides=None, **mesh):
    document = tiny_document({"parallelism.mesh": mesh, **(overrides or {})})
    return resolve(resolve_resources(parse_job(document)))


def program_for(spec, devices=None):
    devices = jax.devices()[: math.prod(spec.mesh.sizes.values())] if devices is None else devices
    return Program(spec, make_mesh(**spec.mesh.all_sizes, devices=devices))


def on_host(program, tree):
    """Works across hosts too."""
    return jax.device_get(jax.jit(lambda tree: tree, out_shardings=program.layout.sharding())(tree))


def batches_for(program, position=0):
    spec, training = program.spec, program.spec.training
    feed, _ = load_feeds(spec, program.task, open_splits(spec))
    positions = Positions(0, position, training.batch_size)
    return feed.for_training(training.seed, positions, training.steps, program.batch_sharding)


@dataclass
class Trajectory:
    losses: np.ndarray
    gradient_norms: np.ndarray
    gradients: dict
    """Of step 1, before clipping."""
    expert_loads: np.ndarray | None
    """Of step 1."""


def trajectory(program, state=None):
    """Runs the real step. After step 1, Adam's first moment is the clipped gradient times a constant."""
    spec, outcomes = program.spec, []
    pauses = (1, spec.training.steps)
    for done in run_steps(
        program, state or program.init(), batches_for(program), pauses.__contains__, Requests
    ):
        outcomes.append(done.outcome)
        if done.step == 1:
            scale = max(done.outcome.gradient_norm / spec.optimizer.clip_norm, 1) / (1 - spec.optimizer.beta1)
            gradients = {
                name.removeprefix("optimizer.first_moment."): scale * array
                for name, array in on_host(program, done.state).items()
                if "first_moment" in name
            }
    return Trajectory(
        np.array([outcome.loss for outcome in outcomes]),
        np.array([outcome.gradient_norm for outcome in outcomes]),
        gradients,
        outcomes[0].expert_loads,
    )


def assert_same_gradients(actual, expected, tolerance=1e-4):
    """Relative to each array's largest entry, since gradients are small enough to pass any absolute bound."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert np.abs(array).max() > 0, name
        np.testing.assert_allclose(
            actual[name], array, rtol=0, atol=tolerance * np.abs(array).max(), err_msg=name
        )


def assert_same_trajectory(actual, expected):
    assert len(actual.losses) == 20
    np.testing.assert_allclose(actual.losses, expected.losses, rtol=0, atol=1e-4)
    np.testing.assert_allclose(actual.gradient_norms, expected.gradient_norms, rtol=0, atol=1e-4)
    assert_same_gradients(actual.gradients, expected.gradients)


def attempt(spec, stop_after=None, from_step=None, logged_step=None, until_step=None, report=None):
    """One attempt, as a lone worker makes it. It asks to stop once it has logged step `stop_after`."""
    splits, events = open_splits(spec), []
    chosen = prepare(spec, splits, from_step)

    def wants_to_stop():
        return stop_after is not None and stop_after in losses_of(events)

    def tell(event):
        events.append(event)
        if report:
            report(event)

    program, claim = program_for(resolve(chosen.spec, chosen.previous)), checkpoint_directory(spec).claim()
    events.append(
        run_attempt(program, splits, claim, chosen.start, tell, wants_to_stop, logged_step, until_step)
    )
    return events


def losses_of(events):
    return {event.step: event.loss for event in events if isinstance(event, Step)}
