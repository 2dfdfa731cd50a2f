"""Distillation from a teacher of another family, with experts, another width and more padding rows."""

import math

import jax
import numpy as np
import pytest

from meshwright.data.batches import Feed
from meshwright.hub.frozen import settle_frozen
from meshwright.planner.compiled.work import count_work
from meshwright.spec import parse_job, resolve, resolve_resources
from meshwright.training.evaluation import Evaluator
from meshwright.training.planning.plan import plan_job
from meshwright.worker.compiling import compile_step
from tests.trainer import reference
from tests.trainer.jobs import (
    MODES,
    RARELY,
    assert_same_gradients,
    attempt,
    batches_for,
    program_for,
    tiny_document,
    tiny_job,
    trajectory,
)
from tests.trainer.training.hlo import shapes

STUDENT = {"model.layers": 1, "model.vocab_size": 258, "data.sequence_length": 24, "training.steps": 3}
EXPERTS = {"model.family": "mixtral", "model.experts": {"count": 4, "active": 2}}
TEACHER = EXPERTS | {"model.width": 48, "model.vocab_size": 264, "optimizer.learning_rate": 0.05}
KEYS = {"kind": "distill", "divergence": "reverse", "temperature": 2, "next_token_share": 0.25}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("teacher"))
    attempt(tiny_job(STUDENT | TEACHER | {"checkpoint.directory": directory}))
    return directory


def distilling(teacher, overrides=None, **mesh):
    settings = STUDENT | {"objective": KEYS | {"teacher": teacher}, "parallelism.mesh": mesh}
    return resolve(settle_frozen(resolve_resources(parse_job(tiny_document(settings | (overrides or {}))))))


@pytest.fixture(scope="module")
def alone(teacher):
    return program_for(distilling(teacher))


@pytest.fixture(scope="module")
def expected(alone):
    return trajectory(alone)


def assert_follows(actual, expected):
    np.testing.assert_allclose(actual.losses, expected.losses, rtol=1e-5)
    np.testing.assert_allclose(actual.gradient_norms, expected.gradient_norms, rtol=1e-4)
    assert_same_gradients(actual.gradients, expected.gradients)


@pytest.mark.parametrize(
    ("mesh", "mode"),
    [
        pytest.param(mesh, mode, marks=pytest.mark.slow if "context" in mesh and mode == "manual" else RARELY)
        for mesh in ({"fsdp": 2, "context": 2, "tensor": 2}, {"data": 2, "tensor": 4})
        for mode in MODES
    ],
    ids=str,
)
def test_every_mesh_and_mode_gives_one_devices_result_in_microbatches(teacher, expected, mesh, mode):
    """A `tensor` of 4 divides the teacher's vocabulary, and not the student's."""
    job = distilling(teacher, {"parallelism.mode": mode, "training.microbatch_size": 1}, **mesh)

    assert_follows(trajectory(program_for(job)), expected)


@pytest.fixture(scope="module")
def expected_with_experts(teacher):
    return trajectory(program_for(distilling(teacher, EXPERTS)))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", MODES)
def test_a_student_with_experts_does_so_on_the_expert_axis(teacher, expected_with_experts, mode):
    settings = EXPERTS | {"parallelism.mode": mode, "training.microbatch_size": 1}
    job = distilling(teacher, settings, expert=2, context=2, tensor=2)

    assert_follows(trajectory(program_for(job)), expected_with_experts)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", MODES)
def test_the_gpus_split_by_vocabulary_gives_one_devices_result(teacher, expected, mode):
    on_gpus = {"parallelism.mode": mode, "resources.accelerator": "h100"}
    program = program_for(distilling(teacher, on_gpus, data=2, fsdp=2, tensor=2))

    assert program.target(program.layout).vocabulary_axes == ("fsdp",)
    assert_follows(trajectory(program), expected)


@pytest.mark.slow
def test_evaluation_gives_the_students_plain_loss_and_its_perplexity_beside_the_divergence(alone, expected):
    state, batch = alone.init(), jax.device_get(next(batches_for(alone)))
    parameters = {name.removeprefix("parameters."): state[name] for name in alone.states.trained}
    plain = float(jax.jit(lambda x: reference.mean_loss(alone.spec.model, x, batch))(parameters))

    found = Evaluator(alone, Feed(lambda rows: jax.tree.map(lambda x: x[rows], batch), 8), 2)(state)

    assert found == pytest.approx(
        {
            "eval_loss": expected.losses[0],
            "eval_divergence": (expected.losses[0] - 0.25 * plain) / 0.75,
            "eval_next_token_loss": plain,
            "eval_perplexity": np.exp(plain),
            "eval_bits_per_byte": plain / np.log(4),
        },
        rel=1e-4,
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_step_never_holds_all_logits_and_costs_what_the_planner_and_the_task_say(tmp_path):
    sizes = {"model.vocab_size": 40_000, "model.layers": 1}
    attempt(tiny_job(sizes | {"model.width": 48, "training.steps": 1, "checkpoint.directory": str(tmp_path)}))
    job = distilling(str(tmp_path), sizes | {"data.sequence_length": 125, "training.remat": "none"})
    program = program_for(job)
    compiled, plan = compile_step(program), plan_job(job, program.task).plan

    assert max(map(math.prod, shapes(compiled.as_text()))) == 100 * 40_000  # Of 1,000 tokens.
    flops = count_work(compiled).flops
    assert plan.flops == pytest.approx(flops, rel=0.02)
    assert 8 * program.task.traits.row_flops(None) == pytest.approx(flops, rel=0.02)
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    assert plan.peak_bytes - plan.memory["runtime"] == pytest.approx(held, rel=0.1)
