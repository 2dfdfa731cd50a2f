"""Whole attempts in one process: logging, evaluating, saving, stopping and resuming."""

import math

import jax
import numpy as np
import pytest

from meshwright.checkpoint import restore_arrays
from meshwright.checkpoint.finite import NotFiniteError
from meshwright.data import open_splits
from meshwright.events import Finished, Saved, Started, Step
from meshwright.objectives import load_task
from meshwright.spec import InputError
from meshwright.storage import CheckpointDirectory
from meshwright.training.loop import FinishedStep
from meshwright.training.metrics import Meter
from meshwright.training.step import Outcome
from meshwright.worker.prepare import prepare
from tests.trainer import reference
from tests.trainer.jobs import attempt, batches_for, losses_of, program_for, tiny_job


def job(directory, overrides=None, **mesh):
    return tiny_job({"checkpoint.directory": str(directory), **(overrides or {})}, **mesh)


def newest_state(spec, directory):
    return jax.device_get(
        restore_arrays(CheckpointDirectory(directory).starting_point(), program_for(spec).states.abstract)
    )


def test_stopping_twice_past_the_end_of_an_epoch_changes_no_bit(tmp_path):
    whole, broken = (job(tmp_path / name, {"training.steps": 30}, fsdp=4) for name in ("whole", "broken"))
    expected = losses_of(attempt(whole))

    runs = [attempt(broken, stop_after=3), attempt(broken, stop_after=14), attempt(broken)]

    stops = [events[-1] for events in runs]
    assert [stop.stopped for stop in stops] == [True, True, False]
    assert stops[0].step < len(open_splits(whole).train) / 8 < stops[1].step
    assert [events[0] for events in runs] == [Started(0), Started(stops[0].step), Started(stops[1].step)]
    assert [item for events in runs for item in losses_of(events).items()] == list(expected.items())
    np.testing.assert_equal(
        newest_state(broken, tmp_path / "broken"), newest_state(whole, tmp_path / "whole")
    )


@pytest.mark.slow
def test_a_run_that_pauses_at_rungs_evaluates_and_saves_there_and_changes_no_bit(tmp_path):
    settings = {"model.layers": 1, "model.dropout": 0.1, "data.eval_fraction": 0.2, "training.seed": 5}
    whole, paused = (job(tmp_path / name, settings) for name in ("whole", "paused"))
    expected = attempt(whole)

    runs = [attempt(paused, until_step=rung) for rung in (7, 7, 99)]

    assert [events[-1] for events in runs] == [Finished(7, True), Finished(7, True), Finished(20, False)]
    assert [[event.step for event in events if isinstance(event, Saved)] for events in runs] == [
        [7],
        [],
        [20],
    ]
    rows = [event for events in runs for event in events if isinstance(event, Step)]
    assert [row.step for row in rows if row.eval_loss is not None] == [7, 20]
    assert [(row.step, row.loss) for row in rows] == list(losses_of(expected).items())
    np.testing.assert_equal(
        newest_state(paused, tmp_path / "paused"), newest_state(whole, tmp_path / "whole")
    )


@pytest.mark.slow
def test_steps_that_were_saved_but_never_heard_of_are_told_again(tmp_path):
    spec = job(tmp_path, {"checkpoint.every_steps": 2, "checkpoint.keep": 1}, fsdp=4)
    unheard = losses_of(attempt(spec, stop_after=4)) | losses_of(attempt(spec, stop_after=12))

    events = attempt(spec, logged_step=3)

    told = events[: events.index(Started(max(unheard)))]
    assert list(losses_of(told).items()) == list(unheard.items())[3:]


@pytest.mark.parametrize(
    "modes", [("auto", "explicit"), ("explicit", "manual"), ("manual", "auto")], ids="-".join
)
@pytest.mark.slow
def test_another_mesh_and_mode_get_the_same_state_batches_and_losses(tmp_path, modes):
    before = job(tmp_path, {"training.steps": 12, "parallelism.mode": modes[0]}, fsdp=4)
    after = job(tmp_path, {"training.steps": 32, "parallelism.mode": modes[1]}, data=2, fsdp=2, tensor=2)
    expected = losses_of(attempt(job(tmp_path / "whole", {"training.steps": 32}, fsdp=4)))
    attempt(before)

    np.testing.assert_equal(newest_state(after, tmp_path), newest_state(before, tmp_path))
    np.testing.assert_equal(*(jax.device_get(next(batches_for(program_for(s), 96))) for s in (before, after)))
    assert losses_of(attempt(after)) == pytest.approx(
        {step: expected[step] for step in range(13, 33)}, abs=1e-4
    )


def test_going_on_from_an_earlier_step_repeats_the_losses_and_sets_later_checkpoints_aside(tmp_path):
    first = losses_of(attempt(job(tmp_path, {"checkpoint.every_steps": 8})))

    again = attempt(job(tmp_path, {"training.steps": 11}), from_step=8)

    assert losses_of(again) == {step: first[step] for step in (9, 10, 11)}
    assert [checkpoint.step for checkpoint in CheckpointDirectory(tmp_path).checkpoints()] == [8, 11]


@pytest.mark.slow
def test_a_resume_passes_over_skipped_batches_once_and_says_when_it_is_too_late(tmp_path):
    # With so small a rate the weights stay as they are, so a loss shows which batch it was.
    still = {"optimizer": {"learning_rate": 1e-20, "schedule": "constant"}, "checkpoint.every_steps": 2}
    plain = losses_of(attempt(job(tmp_path, {**still, "training.steps": 8, "checkpoint.keep": 4})))
    skip = {**still, "data.skip_steps": [[3, 5]]}
    late = job(tmp_path, skip)
    assert "[3, 5] passes over nothing" in prepare(late, open_splits(late), None).notes[-1]

    events = attempt(job(tmp_path, {**skip, "training.steps": 4}), from_step=2)
    events += attempt(job(tmp_path, {**skip, "training.steps": 5}))

    assert losses_of(events) == {3: plain[6], 4: plain[7], 5: plain[8]}


def test_steps_are_logged_evaluated_and_saved_when_due_and_at_the_end(tmp_path):
    overrides = {"training.log_every_steps": 6, "training.eval_every_steps": 8, "data.eval_fraction": 0.25}
    spec = job(tmp_path, {**overrides, "checkpoint.every_steps": 7, "checkpoint.keep": 2})

    events = attempt(spec)

    rows = [event for event in events if isinstance(event, Step)]
    assert [row.step for row in rows] == [6, 8, 12, 16, 18, 20]
    assert [row.step for row in rows if row.eval_loss] == [8, 16, 20]
    assert [event.kept for event in events if isinstance(event, Saved)] == [[7], [7, 14], [14, 20]]
    assert attempt(spec) == [Started(20), Finished(20, stopped=False)]

    held_out = open_splits(spec).held_out
    assert len(held_out) % 8
    everything = jax.tree.map(lambda *rows: np.stack(rows), *(held_out[i] for i in range(len(held_out))))
    state = newest_state(spec, tmp_path)
    parameters = {name.partition(".")[2]: x for name, x in state.items() if name.startswith("parameters.")}
    expected = jax.jit(lambda p: reference.mean_loss(spec.model, p, everything))(parameters)
    assert rows[-1].eval_loss == pytest.approx(float(expected), abs=1e-5)


def test_the_clock_alone_causes_saves(tmp_path, one_device):
    events = attempt(job(tmp_path, {"checkpoint.every_minutes": 1e-9, "training.steps": 7}))

    assert [event.step for event in events if isinstance(event, Saved)] == [1, 4, 7]
    assert list(losses_of(events).values()) == list(one_device.losses[:7])


def test_a_loss_that_is_not_finite_ends_the_run_and_is_never_saved(tmp_path):
    spec = job(tmp_path, {"optimizer.learning_rate": 1e18, "checkpoint.every_steps": 1})

    with pytest.raises(NotFiniteError, match=r"not finite at step \d"):
        attempt(spec)

    assert all(np.isfinite(array).all() for array in newest_state(spec, tmp_path).values())


def test_other_text_or_another_model_is_refused_and_claims_nothing(tmp_path):
    attempt(job(tmp_path / "run", {"training.steps": 1}))
    (tmp_path / "other.txt").write_text("Some other text.")

    with pytest.raises(
        InputError, match=r"data\.train: this is not the text.* 40 documents.* 16 tokens in 1 "
    ):
        attempt(job(tmp_path / "run", {"data.train": str(tmp_path / "other.txt")}))
    with pytest.raises(InputError, match=r"model\.layers: the job was trained with 2.* model\.vocab_size"):
        attempt(job(tmp_path / "run", {"model.layers": 3, "model.vocab_size": 300}))
    assert len(CheckpointDirectory(tmp_path / "run").attempts()) == 1


def test_mfu_is_the_models_flops_over_the_chips_peak():
    overrides = {"model": {"preset": "llama3.1-8b"}, "data.sequence_length": 8192, "training.batch_size": 16}
    spec = tiny_job({**overrides, "resources": {"accelerator": "v6e", "topology": "4x4"}}, fsdp=16)
    meter = Meter(spec, task := load_task(spec))
    outcome = Outcome(1.0, 1.0, 1.0, None, 0, {}, flops=16 * task.traits.row_flops(None))
    for seconds in (0.5, 1.5):
        meter.count(step := FinishedStep(1, outcome, seconds))

    row = meter.row(step, {})

    # 7.505 billion weights take part in products, and attention adds 6 x layers x width x length.
    assert row.tokens_per_second == 16 * 8192
    assert math.isclose(row.mfu, 8192 * (6 * 7.505e9 + 6 * 32 * 4096 * 8192) / 918e12, rel_tol=1e-3)
