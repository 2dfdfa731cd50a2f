"""Mesh, microbatches and remat never change what is computed."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from meshwright.training.program import Program
from tests.trainer import reference
from tests.trainer.jobs import (
    assert_same_gradients,
    assert_same_trajectory,
    batches_for,
    each_in_every_mode,
    every_mode,
    one_of_every_mode,
    program_for,
    tiny_job,
    trajectory,
)


def assert_matches_the_reference(program, actual):
    named = jax.device_get(program.init())
    parameters = {name.partition(".")[2]: x for name, x in named.items() if name.startswith("parameters.")}
    batch = jax.device_get(next(batches_for(program)))
    assert batch.segment_ids.max() > 1

    loss, gradients = jax.jit(
        jax.value_and_grad(lambda p: reference.mean_loss(program.spec.model, p, batch))
    )(parameters)

    assert actual.losses[0] == pytest.approx(float(loss), abs=1e-5)
    assert actual.gradient_norms[0] == pytest.approx(
        np.sqrt(sum((g**2).sum() for g in gradients.values())), 1e-5
    )
    assert_same_gradients(actual.gradients, gradients)


def test_one_device_gives_the_textbook_loss_and_gradients(one_device):
    assert_matches_the_reference(program_for(tiny_job()), one_device)
    assert one_device.losses[-1] < one_device.losses[0] - 1


@one_of_every_mode("manual")
@pytest.mark.slow
def test_a_split_and_tied_vocabulary_gives_the_textbook_loss_and_gradients(mode):
    model = {"model.vocab_size": 256, "model.tie_embeddings": True, "model.heads": 6, "model.kv_heads": 3}
    spec = tiny_job(
        {**model, "model.head_width": 6, "training.steps": 1, "parallelism.mode": mode},
        data=2,
        fsdp=2,
        tensor=2,
    )
    program = program_for(spec)
    assert_matches_the_reference(program, trajectory(program))


@each_in_every_mode("axis", ["data", "fsdp", "tensor"])
def test_each_axis_follows_one_device(one_device, axis, mode):
    assert_same_trajectory(
        trajectory(program_for(tiny_job({"parallelism.mode": mode}, **{axis: 4}))), one_device
    )


@every_mode
def test_all_axes_together_follow_one_device(one_device, mode):
    spec = tiny_job({"parallelism.mode": mode}, data=2, fsdp=2, tensor=2)
    assert_same_trajectory(trajectory(program_for(spec)), one_device)


@pytest.mark.slow
@one_of_every_mode("explicit")
def test_microbatches_with_remat_on_a_mesh_follow_one_device(one_device, mode):
    overrides = {"training.microbatch_size": 1, "training.remat": "full", "parallelism.mode": mode}
    assert_same_trajectory(trajectory(program_for(tiny_job(overrides, fsdp=2, tensor=2))), one_device)


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["projections", "attention"])
def test_keeping_named_results_follows_one_device(one_device, remat):
    assert_same_trajectory(trajectory(program_for(tiny_job({"training.remat": remat}, fsdp=2))), one_device)


def test_microbatches_on_one_device_follow_the_whole_batch(one_device):
    assert_same_trajectory(trajectory(program_for(tiny_job({"training.microbatch_size": 3}))), one_device)


@pytest.mark.slow
def test_devices_in_a_shuffled_order_follow_one_device(one_device):
    devices = np.array(jax.devices())[[5, 0, 3, 6, 2, 7, 1, 4]].reshape(2, 2, 2)
    program = Program(tiny_job(data=2, fsdp=2, tensor=2), Mesh(devices, ("data", "fsdp", "tensor")))
    assert_same_trajectory(trajectory(program), one_device)


def test_bf16_stays_near_f32_and_keeps_the_state_in_f32(one_device):
    program = program_for(tiny_job({"training.precision": "bf16"}, fsdp=2, tensor=2))
    actual = trajectory(program)

    assert {x.dtype.name for x in jax.tree.leaves(program.states.abstract) if x.ndim} == {"float32"}
    assert 1e-6 < np.abs(actual.losses - one_device.losses).max() < 0.02
    assert_same_gradients(actual.gradients, one_device.gradients, tolerance=0.05)
