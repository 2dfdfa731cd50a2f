"""A built-in model's Muon has no guard against misplaced rows, since its layouts need none."""

import jax
import numpy as np

from tests.trainer.jobs import program_for, tiny_job

MUON, MESH = {"optimizer.name": "muon"}, {"data": 2, "fsdp": 2, "tensor": 2}


def test_the_step_gathers_no_operand_for_the_optimizer():
    def constraints(overrides):
        return str(program_for(tiny_job(overrides, **MESH)).trace_step().jaxpr).count("sharding_constraint")

    assert constraints(MUON) == constraints({})


def test_the_update_equals_that_of_one_device():
    def change(**mesh):
        states, random = program_for(tiny_job(MUON, **mesh)).states, np.random.default_rng(0)
        state = {name: np.zeros(x.shape, x.dtype) for name, x in states.abstract.items()}
        gradients = {name: random.normal(size=state[name].shape).astype("f4") for name in states.trained}
        given = (states.shardings, {name: states.shardings[name] for name in gradients})
        after = jax.jit(states.update, in_shardings=given, out_shardings=states.shardings)(state, gradients)
        return np.concatenate([np.ravel(after[name]) for name in gradients])

    expected = change()

    np.testing.assert_allclose(change(**MESH), expected, atol=1e-4 * np.abs(expected).max())
