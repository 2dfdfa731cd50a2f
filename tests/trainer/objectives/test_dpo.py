"""tests/peers/test_dpo.py compares each variant with TRL."""

import functools
import math
import tempfile

import jax
import numpy as np
import pytest

from meshwright.data import open_splits
from meshwright.events import Evaluated
from meshwright.objectives.row_cache import RowCache
from meshwright.ops import branches
from tests.trainer.jobs import SCRATCH, attempt, one_of_every_mode, program_for
from tests.trainer.objectives.post_training import EXPERTS, MESHES, assert_follows, dpo_job, figures

EVALUATED = {"training.eval_every_steps": 2}


@pytest.fixture
def measured(monkeypatch):
    """The tokens of each row that goes through the reference."""
    rows, original = [], RowCache.__init__

    def spying(self, attempt, shape):
        def measure(model, batch):
            rows.extend(row.tobytes() for row in batch.tokens if row.any())
            return attempt.measure(model, batch)

        original(self, type(attempt)(**vars(attempt) | {"measure": measure}), shape)

    monkeypatch.setattr(RowCache, "__init__", spying)
    return rows


def test_the_reference_reads_a_row_once_over_epochs_evaluations_and_a_restart(tmp_path, measured):
    whole = attempt(job := dpo_job(tmp_path / "whole", EVALUATED | {"training.steps": 8}))
    splits, once = open_splits(job), sorted(measured)
    measured.clear()
    job = dpo_job(tmp_path / "stopped", EVALUATED | {"training.steps": 8})
    stopped = attempt(job, until_step=2) + attempt(job)

    assert 2 * len(splits.train) < 8 * job.training.batch_size
    assert len(once) == len(set(once)) == len(splits.train) + len(splits.held_out)
    assert sorted(measured) == once
    assert figures(stopped) == figures(whole)
    (initial,), steps = (x for x in whole if isinstance(x, Evaluated)), figures(whole)
    np.testing.assert_allclose([initial.eval_loss, steps[1]["loss"]], math.log(2), atol=1e-5)
    assert steps[8]["eval_accuracy"] == 1
    assert steps[8]["margin"] == pytest.approx(
        steps[8]["chosen_reward"] - steps[8]["rejected_reward"], abs=1e-5
    )
    assert steps[8]["eval_loss"] < 0.6


def test_with_lora_the_state_has_no_second_copy_of_the_weights(tmp_path):
    lora = {"model.lora": {"rank": 2}}
    dpo, plain = (program_for(dpo_job(tmp_path, lora | x)) for x in ({}, {"objective.kind": "next_token"}))

    assert jax.tree.map(np.shape, dpo.states.abstract) == jax.tree.map(np.shape, plain.states.abstract)


@functools.cache
def on_one_device():
    return figures(attempt(dpo_job(tempfile.mkdtemp(dir=SCRATCH), EXPERTS | {"training.batch_size": 16})))


@pytest.mark.slow
@one_of_every_mode("auto")
def test_a_mesh_with_microbatches_gives_one_devices_result(tmp_path, mode, monkeypatch):
    expected = on_one_device()
    monkeypatch.setattr(
        branches, "_SHORT_ROW", 0
    )  # The mesh with no `context` then reads the rows as they are.
    settings = {"parallelism.mode": mode, "training.microbatch_size": 2, "training.batch_size": 16}

    assert_follows(dpo_job(tmp_path, EXPERTS | settings, **MESHES[mode]), expected)
