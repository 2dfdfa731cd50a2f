"""The seed and the optimizer's numbers are inputs of the programs, so one program serves many jobs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from meshwright.sharding import make_mesh
from meshwright.spec.optimizer import NUMBER_KEYS
from meshwright.task.definition import Task
from meshwright.training.loop import run_steps
from meshwright.training.program import Program
from meshwright.training.save_and_stop import Requests
from tests.trainer.jobs import program_for, tiny_job

STEPS = 12
OTHER = {
    "learning_rate": 0.05,
    "final_learning_rate": 0.0,
    "warmup_steps": 0,
    "warmup_fraction": 0.25,
    "decay_steps": 10,
    "cooldown_steps": 4,
    "beta1": 0.7,
    "beta2": 0.999,
    "weight_decay": 0.0,
    "clip_norm": 0.0,
}
TARGET = np.linspace(-3, 3, 6, dtype=np.float32).reshape(2, 3)


def error(weights):
    return jnp.sum((weights["w"] - TARGET) ** 2)


def small_program(settings, dtype=jnp.float32, optimizer=None):
    task = Task(
        init=lambda key: {"w": jnp.ones((2, 3), dtype)},
        loss=lambda weights, batch, keys: (error(weights), 1.0),
        optimizer=optimizer,
    )
    spec = tiny_job({"optimizer": settings, "training.steps": STEPS})
    return Program(spec, make_mesh(devices=jax.devices()[:1]), task)


def trained(program, step=None):
    """The weights after `STEPS`, by the program's own step or by another's."""
    program._step = step
    row = program.task.traits.padding_row(program.spec.data.sequence_length)
    batch = jax.tree.map(lambda x: np.stack([x] * program.spec.training.batch_size), row)
    *_, done = run_steps(program, program.init(), [batch] * STEPS, STEPS.__eq__, Requests)
    return done.state["parameters.w"]


def by_optax(optimizer):
    weights = {"w": jnp.ones((2, 3))}
    state = optimizer.init(weights)

    @jax.jit
    def step(weights, state):
        updates, state = optimizer.update(jax.grad(error)(weights), state, weights)
        return optax.apply_updates(weights, updates), state

    for _ in range(STEPS):
        weights, state = step(weights, state)
    return weights["w"]


def lowered(traced):
    return traced.lower().as_text()


def test_no_number_and_no_seed_shows_in_the_programs_of_a_model_with_dropout():
    def programs(optimizer, seed):
        settings = {"optimizer": {"schedule": "wsd", **optimizer}, "training.seed": seed}
        program = program_for(tiny_job(settings | {"model.dropout": 0.1, "model.layers": 1}))
        states = program.states
        inits = (states.model_init.trace(), states.optimizer_init.trace())
        return list(map(lowered, (program.trace_step(), program.trace_evaluation(8), *inits)))

    assert OTHER.keys() == set(NUMBER_KEYS)
    assert programs({}, 0) == programs(OTHER, 2**31 - 1)


@pytest.mark.parametrize(
    ("name", "schedule", "unused"),
    [("lion", "linear", ()), ("muon", "cosine", ()), ("sgd", "cosine", ("beta2",))],
)
def test_no_number_shows_in_the_step_of_any_rule(name, schedule, unused):
    other = {key: OTHER[key] for key in OTHER.keys() - {"cooldown_steps", *unused}}
    first, second = (small_program({"name": name, "schedule": schedule, **x}) for x in ({}, other))

    assert lowered(first.trace_step()) == lowered(second.trace_step())


def from_step_1(warmup, peak, decay):
    """Optax counts from 0, and a job's warm-up reaches its peak at step `warmup`."""
    joined = optax.join_schedules([optax.linear_schedule(0, peak, warmup), decay], [warmup])
    return lambda done: joined(done + 1)


COSINE = from_step_1(3, 0.05, optax.cosine_decay_schedule(0.05, 7, 0.2))
COSINE_KEYS = {"learning_rate": 0.05, "final_learning_rate": 0.01, "warmup_steps": 3, "decay_steps": 10}
LINEAR = from_step_1(3, 0.05, optax.linear_schedule(0.05, 0.0, 9))
LINEAR_KEYS = {"learning_rate": 0.05, "final_learning_rate": 0, "warmup_fraction": 0.25, "schedule": "linear"}
CLIP = optax.clip_by_global_norm(0.5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            COSINE_KEYS | {"beta1": 0.7, "beta2": 0.8, "weight_decay": 0.3, "clip_norm": 0.5},
            optax.chain(CLIP, optax.adamw(COSINE, 0.7, 0.8, weight_decay=0.3)),
        ),
        (LINEAR_KEYS | {"beta1": 0, "beta2": 0, "weight_decay": 0, "clip_norm": 0}, optax.adam(LINEAR, 0, 0)),
        (
            LINEAR_KEYS | {"name": "sgd", "beta1": 0.6, "weight_decay": 0, "clip_norm": 0},
            optax.sgd(LINEAR, 0.6),
        ),
    ],
    ids=["adamw", "zeros", "sgd"],
)
def test_another_jobs_step_gives_what_optax_does_with_constants(settings, expected):
    other = small_program({key: settings[key] for key in settings.keys() & {"name", "schedule"}})

    actual = trained(small_program(settings), other.compile_step())

    np.testing.assert_allclose(actual, by_optax(expected), rtol=0, atol=2e-6)


def test_sgd_with_no_momentum_keeps_no_arrays():
    program = small_program(COSINE_KEYS | {"name": "sgd", "beta1": 0, "weight_decay": 0, "clip_norm": 0.5})

    assert program.states.abstract.keys() == {"step", "parameters.w"}
    np.testing.assert_allclose(trained(program), by_optax(optax.chain(CLIP, optax.sgd(COSINE))), atol=2e-6)


def test_weights_and_moments_in_16_bits_stay_so():
    program = small_program({}, jnp.bfloat16)
    state, _ = program.trace_step().out_info

    assert {x.dtype.name for name, x in state.items() if name != "step"} == {"bfloat16"}


def test_a_tasks_optimizer_gets_the_rate_as_an_input_and_keeps_its_own_arrays_concrete():
    def optimizer(schedule):
        return optax.masked(optax.sgd(schedule), {"w": jnp.ones(()) > 0})

    other = small_program({}, optimizer=optimizer).compile_step()
    actual = trained(small_program(COSINE_KEYS | {"clip_norm": 0}, optimizer=optimizer), other)

    np.testing.assert_allclose(actual, by_optax(optax.sgd(COSINE)), atol=2e-6)


def test_a_tasks_optimizer_may_read_the_schedule_as_it_is_made():
    program = small_program(COSINE_KEYS | {"clip_norm": 0}, optimizer=lambda s: optax.sgd(float(s(2))))

    np.testing.assert_allclose(trained(program), by_optax(optax.sgd(0.05)), atol=2e-6)


def test_a_shared_step_draws_from_each_jobs_own_seed():
    def program(seed):
        task = Task(
            init=lambda key: {"w": jnp.zeros(())},
            loss=lambda weights, batch, keys: (weights["w"] * jax.random.uniform(keys[3]), 1.0),
            optimizer=optax.sgd(1.0),
        )
        return Program(tiny_job({"training.seed": seed}), make_mesh(devices=jax.devices()[:1]), task)

    key = jax.random.wrap_key_data(np.array([1, 2**31 - 1], np.uint32))
    draws = [jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, n + 1), 3)) for n in range(STEPS)]

    assert trained(program(2**31 - 1), program(0).compile_step()) == pytest.approx(-sum(draws))
