"""The `objective` section, and the z-loss in training and out of evaluation."""

import functools
import math

import jax
import numpy as np
import pytest

from meshwright.data.batches import Feed
from meshwright.objectives import OBJECTIVES
from meshwright.spec import InputError, check_change, parse_job
from meshwright.spec.objective import KINDS
from meshwright.training.evaluation import Evaluator
from tests.trainer import reference
from tests.trainer.jobs import (
    assert_same_gradients,
    batches_for,
    one_of_every_mode,
    program_for,
    tiny_document,
    tiny_job,
    trajectory,
)
from tests.trainer.tasks.runs import task_document

Z_LOSS = 0.05
# `tensor` splits a vocabulary of 258, so the logsumexp spans devices.
JOB = {"objective.z_loss": Z_LOSS, "model.layers": 1, "model.vocab_size": 258, "training.steps": 1}


@pytest.fixture(scope="module")
def start():
    """A program on one device, its first state and batch, and the textbook loss as a function of both."""
    program = program_for(tiny_job(JOB))
    state, batch = program.init(), jax.device_get(next(batches_for(program)))
    parameters = {name.removeprefix("parameters."): state[name] for name in program.states.names}
    textbook = functools.partial(reference.mean_loss, program.spec.model, batch=batch)
    return program, state, batch, parameters, textbook


@pytest.fixture(scope="module")
def expected(start):
    *_, parameters, textbook = start
    return jax.jit(jax.value_and_grad(functools.partial(textbook, z_loss=Z_LOSS)))(parameters)


@one_of_every_mode("manual")
def test_a_z_loss_gives_the_textbook_loss_and_gradients(mode, expected):
    job = tiny_job(JOB | {"parallelism.mode": mode, "training.microbatch_size": 2}, fsdp=2, tensor=2)

    actual = trajectory(program_for(job))

    assert actual.losses[0] == pytest.approx(float(expected[0]), abs=1e-5)
    assert actual.losses[0] > math.log(258) + 1
    assert_same_gradients(actual.gradients, expected[1])


def test_evaluation_leaves_the_z_loss_out(start):
    program, state, batch, parameters, textbook = start
    plain = float(jax.jit(textbook)(parameters))
    feed = Feed(lambda rows: jax.tree.map(lambda x: x[rows], batch), 8)

    assert Evaluator(program, feed, bytes_per_token=2)(state) == pytest.approx(
        {"eval_loss": plain, "eval_perplexity": np.exp(plain), "eval_bits_per_byte": plain / np.log(4)}, 1e-5
    )


def test_every_kind_that_a_job_may_name_is_in_the_table():
    assert set(KINDS) == set(OBJECTIVES)


def test_a_job_without_the_section_predicts_the_next_token():
    assert parse_job(tiny_document()).objective.model_dump() == {"kind": "next_token", "z_loss": 0.0}


def test_a_given_section_is_stored_with_the_job():
    stored = parse_job(tiny_document({"objective.z_loss": 0.5})).document()

    assert parse_job(stored).objective.model_dump() == {"kind": "next_token", "z_loss": 0.5}


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"kind": "ppo"}, "objective.kind: 'ppo' is not known. Use next_token, dpo, distill, grpo or module"),
        ({"z_loss": -1}, "objective.z_loss: must be greater than or equal to 0"),
    ],
)
def test_a_bad_value_is_refused(section, message):
    with pytest.raises(InputError, match=message):
        parse_job(tiny_document({"objective": section}))


@pytest.mark.parametrize("kind", ["task", "script"])
def test_only_a_model_has_an_objective(kind):
    document = task_document("mine:task", "/run") if kind == "task" else {"script": {"entry": "mine:main"}}
    assert "objective" not in parse_job(document).document()

    with pytest.raises(InputError, match=f"objective: a {kind} has its own loss. Leave it out"):
        parse_job(document | {"objective": {"z_loss": 0.1}})


def test_a_resume_with_another_z_loss_gets_a_notice():
    (note,) = check_change(tiny_job(), tiny_job({"objective.z_loss": 0.5}))

    assert "objective.z_loss was 0.0, and is now 0.5." in note
