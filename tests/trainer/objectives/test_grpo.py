"""tests/peers/test_grpo.py compares the loss and its gradient with TRL's."""

import dataclasses
import functools
import tempfile

import numpy as np
import pytest

from meshwright.data import open_splits
from meshwright.events import Notice, Scored, Started
from meshwright.objectives import rollouts
from meshwright.objectives.groups import Group, figures_of, rows_of
from meshwright.spec import InputError
from meshwright.spec.mesh_axes import MeshSpec
from meshwright.spec.objective import GrpoSpec
from meshwright.task.traits import Answering
from meshwright.training import short_rows
from meshwright.training.planning.sampling import largest_wave
from meshwright.worker.prepare import newest_start
from tests.trainer.jobs import SCRATCH, attempt, one_of_every_mode
from tests.trainer.objectives.post_training import (
    EXPERTS,
    HERE,
    MESHES,
    assert_follows,
    dpo_job,
    figures,
    grpo_job,
)

SETTINGS = GrpoSpec(rewards=["a:f", {"entry": "a:g", "weight": 2}], group_size=3)
NAN = float("nan")


@pytest.fixture(autouse=True)
def many_ends(monkeypatch):
    """A quarter of the tokens end an answer, so that a model with random weights gives uneven lengths."""
    monkeypatch.setattr(rollouts, "end_tokens", lambda _: [*range(192, 256)])


def group(prompt, answers, scores, cut_off=(False, False, False)):
    return Group(np.array(prompt), [*map(np.array, answers)], np.array(cut_off), np.array(scores, float))


GROUPS = [
    group([1, 2], [[3], [4], [5, 6]], [[0.1, 0]] * 3),
    group([7, 8, 9], [[10, 11], [12, 13, 14], [15]], [[1, 0], [0, 1], [6, NAN]], (False, True, False)),
]


def test_a_row_has_its_prompt_once_and_only_the_answers_that_have_a_gradient():
    rows, notes = rows_of(GROUPS, SETTINGS, 3, 6)

    assert not np.stack(rows)[:, [0, 2]].any()
    assert [x[1].tolist() for x in rows] == [
        [7, 8, 9, 10, 9, 0],
        [8, 9, 10, 11, 15, 0],
        [1, 1, 1, 1, 1, 0],
        [0, 1, 2, 3, 2, 0],
        [0, 0, 1, 1, 1, 0],
    ]
    # The rewards are 1, 2 and 6. The equal group's four tokens count, and the cut-off answer's do not.
    np.testing.assert_allclose(notes.advantages[1], np.array([0, 0, -2, -2, 3, 0]) / (7**0.5 + 1e-4), 1e-6)
    assert notes.counts.tolist() == [0, 7, 0]


def test_with_a_kl_term_every_answer_is_in_its_row():
    settings = SETTINGS.model_copy(update={"beta": 0.1, "cut_off_answers": "train"})

    rows, notes = rows_of(GROUPS, settings, 2, 8)

    assert (rows.weights.sum(axis=1).tolist(), notes.counts.sum()) == ([4, 6], 10)


def test_equal_groups_and_cut_off_answers_are_counted():
    assert figures_of(GROUPS, SETTINGS, ["f", "g"]) == pytest.approx(
        {
            "reward": 9.3 / 6,
            "reward_f": 7.3 / 6,
            "reward_g": 1 / 5,
            "reward_std": 7**0.5 / 2,
            "answer_length": 10 / 6,
            "cut_off_share": 1 / 6,
            "equal_groups_share": 1 / 2,
        }
    )


def test_an_answer_that_no_function_scored_has_no_advantage_and_moves_no_mean():
    unscored = dataclasses.replace(GROUPS[1], scores=np.array([[1, NAN], [NAN, NAN], [4, NAN]]))

    advantages = unscored.advantages(SETTINGS.model_copy(update={"scale_advantages": False}))

    assert advantages.tolist() == [-1.5, 0, 1.5]


@pytest.mark.parametrize(
    ("free", "given", "prompts"), [(1e9, None, 20), (100, None, 8), (0, None, 2), (0, 3, 6)]
)
def test_the_fewest_waves_that_fit_are_chosen(free, given, prompts):
    sampling = Answering(20, given, lambda model, mesh, count: 10 * count)

    assert largest_wave(sampling, None, MeshSpec(fsdp=2), free) == (prompts, 10 * prompts)


OFF_POLICY = {
    "objective.steps_per_generation": 2,
    "objective.beta": 0.05,
    "objective.clip": 0.02,
    "optimizer.learning_rate": 0.01,
}


@pytest.mark.processes
def test_a_restart_repeats_the_samples_even_between_the_steps_of_one_generation(tmp_path):
    job = grpo_job(tmp_path / "stopped", OFF_POLICY)

    whole, stopped = (
        attempt(grpo_job(tmp_path / "whole", OFF_POLICY)),
        attempt(job, stop_after=2) + attempt(job),
    )

    steps = figures(whole)
    assert [x.step for x in stopped if isinstance(x, Started)] == [0, 3]
    assert figures(stopped) == steps
    assert [x for x in stopped if isinstance(x, Scored)] == [x for x in whole if isinstance(x, Scored)]
    assert [steps[step]["clipped_share"] > 0 for step in steps] == [False, True, False, True]
    assert steps[1]["kl"] < 1e-8 < steps[3]["kl"]
    assert steps[4]["eval_loss"] == pytest.approx(-steps[4]["eval_reward"])
    assert 0 < steps[1]["cut_off_share"] < 0.5


@pytest.mark.slow
@pytest.mark.processes
def test_a_reward_that_raises_is_named_and_the_steps_before_it_are_saved(tmp_path):
    reward = {"entry": f"{HERE}:fails_while_told_to", "args": {"flag": str(flag := tmp_path / "flag")}}
    job, events = grpo_job(tmp_path / "run", {"objective.rewards": [reward], "training.steps": 9}), []

    def watch(event):
        events.append(event)
        if isinstance(event, Notice):
            flag.touch()

    with pytest.raises(
        InputError, match=r"(?s)fails_while_told_to.*answer 1 to row \d+ at step 4"
    ) as failure:
        attempt(job, report=watch)

    assert "no such sum" in str(failure.value)
    (notice,) = (x.text for x in events if isinstance(x, Notice))
    assert notice.startswith("No answer had an advantage in steps 1 to 3. In each group, all answers got the")
    assert newest_start(job, None).step == 3


def run_with_a_flag_from_step_3(folder, function, events):
    """The flag is raised by the notice of three idle steps, so the evaluation at step 3 meets it first."""
    reward = {"entry": f"{HERE}:{function}", "args": {"flag": str(folder / "flag")}}

    def watch(event):
        events.append(event)
        if isinstance(event, Notice):
            (folder / "flag").touch()

    attempt(grpo_job(folder / "run", {"objective.rewards": [reward], "training.steps": 3}), report=watch)


@pytest.mark.slow
@pytest.mark.processes
def test_a_reward_that_raises_in_the_last_evaluation_loses_no_step(tmp_path):
    with pytest.raises(InputError, match="held-out row 0"):
        run_with_a_flag_from_step_3(tmp_path, "fails_while_told_to", events := [])

    assert [*figures(events)] == [1, 2, 3]
    assert newest_start(grpo_job(tmp_path / "run"), None).step == 3


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.processes
def test_a_job_outlasts_an_evaluation_that_gets_no_score(tmp_path):
    run_with_a_flag_from_step_3(tmp_path, "away_while_told_to", events := [])

    assert np.isnan(figures(events)[3]["eval_loss"])
    assert [x.text for x in events if isinstance(x, Notice)][1].endswith("this evaluation has no reward.")
    assert newest_start(grpo_job(tmp_path / "run"), None).step == 3


@pytest.mark.parametrize(
    ("job", "key", "value", "is_same"),
    [
        (grpo_job, "rewards", ["a:f"], False),
        (grpo_job, "max_new_tokens", 7, False),
        (grpo_job, "beta", 0.5, True),
        (dpo_job, "beta", 0.5, False),
        (dpo_job, "reference", "builtin:start", True),
    ],
)
def test_evaluation_losses_compare_only_under_the_same_keys(tmp_path, job, key, value, is_same):
    before, after = (open_splits(job(tmp_path, x)) for x in ({}, {f"objective.{key}": value}))

    assert (before.held_out_fingerprint == after.held_out_fingerprint) == is_same


ON_MESHES = EXPERTS | OFF_POLICY | {"training.steps": 3, "data.eval": None}


@functools.cache
def on_one_device():
    return figures(attempt(grpo_job(tempfile.mkdtemp(dir=SCRATCH), ON_MESHES)))


@pytest.mark.slow
@pytest.mark.processes
@one_of_every_mode("manual")
def test_a_mesh_with_microbatches_cut_to_their_rows_gives_one_devices_result(tmp_path, mode, monkeypatch):
    expected = on_one_device()
    monkeypatch.setattr(short_rows, "_LEAST_SAVING", 1)
    settings = {"parallelism.mode": mode, "training.microbatch_size": 1, "objective.prompts_at_once": 1}
    job = grpo_job(tmp_path, ON_MESHES | settings, **MESHES[mode])

    assert short_rows.lengths_for(job.row_length, 32) == [32, 48]
    assert_follows(job, expected)
