"""A task's MFU comes from the FLOPs that the planner counts. These jobs name a GPU and run on CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshwright as mw
from meshwright.objectives import load_task
from meshwright.training.planning.plan import plan_job
from meshwright.training.planning.tracing import TracedJob
from tests.trainer.jobs import attempt
from tests.trainer.tasks.runs import rows_of, task_job

H100, PEAK = {"resources.accelerator": "h100"}, 989e12
# Each of three layers multiplies 8 x 4 tokens by a 16 x 16 matrix. The backward pass has two such products
# a layer, but only one in the first, whose input needs no gradient.
FLOPS = (3 + 5) * 2 * (8 * 4) * 16 * 16


def net_job(directory, overrides):
    return task_job("tests.trainer.planning.tasks:net", directory, overrides, fsdp=2)


def test_the_plan_and_the_steps_count_each_product_once_whatever_is_recomputed_or_resumed(tmp_path):
    settings = H100 | {"training.remat": "full", "training.microbatch_size": 2, "training.log_every_steps": 2}
    first, resumed = (net_job(tmp_path, settings | {"training.steps": steps}) for steps in (2, 4))

    plan = plan_job(first, load_task(first)).plan
    rows = rows_of(attempt(first)) + rows_of(attempt(resumed))

    assert [row.step for row in rows] == [2, 4]
    for each in (plan, *rows):
        assert each.mfu == pytest.approx(FLOPS / each.step_seconds / (2 * PEAK), rel=1e-6, abs=0)


def test_a_tasks_own_remat_and_its_optimizers_products_are_not_counted(tmp_path):
    def loss(matrices, x, keys):
        for matrix in matrices:
            x = jax.checkpoint(lambda x, matrix: jnp.tanh(x @ matrix))(x, matrix)
        return x.sum(), len(x)

    task = mw.Task(
        init=lambda key: [jnp.ones((16, 16))] * 3,
        loss=loss,
        batch=lambda rows: np.ones((len(rows), 4, 16), "f4"),
    )
    job = net_job(tmp_path, H100 | {"optimizer.name": "muon"})

    assert TracedJob(job, task).useful_flops == FLOPS


def test_a_task_that_the_planner_cannot_trace_trains_with_no_mfu(tmp_path):
    settings = H100 | {"parallelism.mode": "manual", "training.steps": 2}

    rows = rows_of(attempt(task_job("one_mesh_task", tmp_path, settings, tensor=2)))

    assert [(row.step, row.mfu) for row in rows] == [(1, None), (2, None)]


def test_a_chip_with_no_known_peak_gives_no_mfu(tmp_path):
    assert [row.mfu for row in rows_of(attempt(net_job(tmp_path, {"training.steps": 1})))] == [None]
