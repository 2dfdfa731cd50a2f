import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import meshwright as mw
from meshwright.events import Evaluated
from meshwright.objectives import load_task
from meshwright.spec import InputError
from meshwright.task.definition import as_task
from meshwright.training.evaluation_hook import EvaluationHook
from tests.trainer.jobs import attempt, program_for, tiny_document
from tests.trainer.tasks import models
from tests.trainer.tasks.runs import rows_of, task_job

HOOKED = f"{__name__}:descending_task"


def descending_task(is_held_out=False):
    """Each step of SGD takes 1 from each of 8 weights that start at 0."""

    def batch(rows, keys):
        return np.array([np.random.default_rng(key).random() for key in keys], np.float32)

    def on_evaluation(step, model):
        return {"step": step, "weights": model["w"].sum()}

    return mw.Task(
        init=lambda key: {"w": jnp.zeros(8)},
        loss=lambda model, batch, keys: (model["w"].sum() * len(batch) + 0 * batch.sum(), len(batch)),
        batch=batch,
        batch_threads=2,
        on_evaluation=on_evaluation,
        optimizer=optax.sgd(1.0),
        **{"eval_batch": batch, "eval_rows": 8} if is_held_out else {},
    )


def hooked_text_task():
    return dataclasses.replace(models.text_task(), on_evaluation=lambda step, model: None)


@pytest.mark.parametrize("is_held_out", [False, True])
def test_the_hook_sees_the_model_before_training_and_at_each_evaluation(tmp_path, is_held_out):
    overrides = {
        "task.args.is_held_out": is_held_out,
        "training": {"steps": 5, "batch_size": 8, "eval_every_steps": 2, "log_every_steps": 100},
        "optimizer": {"clip_norm": 100.0},
    }

    events = attempt(task_job(HOOKED, tmp_path, overrides, fsdp=2))

    (initial,) = (event for event in events if isinstance(event, Evaluated))
    assert initial.metrics == {"eval_step": 0, "eval_weights": 0}
    assert {row.step: (row.metrics, row.eval_loss) for row in rows_of(events)} == {
        step: ({"eval_step": step, "eval_weights": -8 * step}, -8 * step if is_held_out else None)
        for step in (2, 4, 5)
    }


def test_with_the_jobs_data_and_nothing_held_out_only_a_hook_gives_a_reason_to_evaluate(tmp_path):
    data = {key: value for key, value in tiny_document()["data"].items() if not key.startswith("eval")}
    overrides = {"data": data, "training.eval_every_steps": 2}
    assert load_task(task_job(f"{__name__}:hooked_text_task", tmp_path, overrides)).on_evaluation
    with pytest.raises(InputError, match="eval_every_steps: there is nothing to evaluate on"):
        load_task(task_job("text_task", tmp_path, overrides))


@pytest.fixture(scope="module")
def call():
    program = program_for(task_job(HOOKED, "/unused", {"optimizer": {}}))

    def call(hook):
        program.states.task = dataclasses.replace(program.task, on_evaluation=hook)
        return EvaluationHook(program.states)(3, {"parameters.w": jnp.ones(8)}, {"eval_loss", "eval_y"})

    return call


def test_any_kind_of_real_number_is_logged_and_nothing_is_fine(call):
    numbers = {"a": 1, "b": np.float16(2), "c": jnp.bfloat16(3), "d": np.array(4), "e": np.True_}
    found = call(lambda step, model: numbers)
    assert found == {"eval_a": 1, "eval_b": 2, "eval_c": 3, "eval_d": 4, "eval_e": 1}
    assert {type(value) for value in found.values()} == {float}
    assert call(lambda step, model: None) == call(None) == {}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (0.5, "it returned a float. Return None, or numbers by name"),
        ({"a": np.zeros(2)}, r"a has the shape \(2,\)"),
        ({"a": "0.5"}, "a is a str"),
        ({"a": None}, "a is a NoneType"),
        ({"a": np.complex64(1)}, "a has the type complex64"),
        ({"top 5": 1}, "'top 5' cannot name a metric"),
        ({"eval_a": 1}, "'eval_a' cannot name a metric"),
        ({3: 1}, "3 cannot name a metric"),
        ({"loss": 1}, "eval_loss comes from the held-out rows"),
        ({"y": 1}, "eval_y comes from the held-out rows"),
        ({f"a{number}": 1 for number in range(101)}, "101 numbers. Return at most 100"),
    ],
)
def test_a_bad_result_is_named(call, result, message):
    with pytest.raises(InputError, match=rf"Task\.on_evaluation: .*{message}"):
        call(lambda step, model: result)


def test_a_hook_that_donates_the_model_is_told_so(call):
    with pytest.raises(InputError, match="it donated or deleted an array of the model"):
        call(lambda step, model: {"a": jax.jit(lambda x: x + 1, donate_argnums=0)(model["w"])[0]})


def test_a_hook_with_other_parameters_is_refused_as_the_task_is_loaded():
    with pytest.raises(InputError, match=r"Task\.on_evaluation: it must take two arguments"):
        as_task(models.plain_task(on_evaluation=lambda model: None))
