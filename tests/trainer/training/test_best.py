"""The evaluation before training, the best checkpoints, and patience."""

import json
import math
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import optax
import psutil
import pytest
from safetensors.numpy import load_file

import meshwright as mw
from meshwright.events import Evaluated, Finished, HeldOutSince, Notice, Saved, Started, Step
from meshwright.inference.export import export
from meshwright.inference.load import with_model
from meshwright.objectives import load_task
from meshwright.spec import InputError, apply_overrides, parse_job, resolve, resolve_resources
from meshwright.storage import CheckpointDirectory, Claim, locate, start_at
from tests.trainer.checkpoint.test_recovery import of_kind, step, steps_in
from tests.trainer.jobs import attempt, tiny_document
from tests.trainer.tasks.runs import task_job


def walk_task(target=3.2, dtype="float32", is_evaluated=True):
    """After step n the weight is n, and the evaluation loss is `(n - target) ** 2`."""
    held_out = {"eval_batch": lambda rows: np.full(len(rows), float(target), "f4"), "eval_rows": 8}
    return mw.Task(
        init=lambda key: {"w": jnp.zeros((), dtype)},
        loss=lambda model, batch, keys: (-jnp.sum(batch * model["w"]), len(batch)),
        eval_loss=lambda model, batch, keys: (jnp.sum((batch - model["w"]) ** 2), len(batch)),
        batch=lambda rows: np.ones(len(rows), "f4"),
        optimizer=optax.sgd(1.0),
        **held_out if is_evaluated else {},
    )


def job(directory, steps, overrides=None):
    settings = {"training.steps": steps, "training.eval_every_steps": 1, "optimizer": {"clip_norm": 0}}
    return task_job(f"{__name__}:walk_task", directory, settings | {"checkpoint.keep": 1} | (overrides or {}))


def notices(events):
    return " ".join(notice.text for notice in of_kind(Notice, events))


def test_the_first_evaluation_precedes_step_1_and_is_told_again_only_to_a_service_that_lacks_it(tmp_path):
    initial = Evaluated(pytest.approx(3.2**2))

    events = attempt(job(tmp_path, 2))

    assert events[:2] == [Started(0), initial]
    assert [row.step for row in of_kind(Step, events)] == [1, 2]
    assert of_kind(Evaluated, attempt(job(tmp_path, 3), logged_step=1)) == []
    assert of_kind(Evaluated, attempt(job(tmp_path, 4))) == []
    assert attempt(job(tmp_path, 4), logged_step=0)[0] == initial


def test_only_steps_among_the_best_are_saved_and_those_outlast_newer_ones_and_a_resume(tmp_path):
    best = {"checkpoint.keep_best": 2}

    events = attempt(job(tmp_path, 6, best)) + attempt(job(tmp_path, 9, best))

    assert [(saved.kept, saved.best) for saved in of_kind(Saved, events)] == [
        ([1], 1),
        ([1, 2], 2),
        ([2, 3], 3),
        ([3, 4], 3),
        ([3, 4, 6], 3),
        ([3, 4, 9], 3),
    ]
    assert [float(mw.restore(tmp_path, step=each)["w"]) for each in ("best", 4, None)] == [3, 4, 9]


def test_a_best_step_whose_save_failed_does_not_keep_the_next_best_from_being_saved(tmp_path, monkeypatch):
    commit = Claim.commit

    def failing(claim, manifest):
        if manifest.step == 3:
            raise OSError("The disk is gone")
        commit(claim, manifest)

    monkeypatch.setattr(Claim, "commit", failing)
    attempt(job(tmp_path, 8, {"checkpoint.keep_best": 1}))

    assert steps_in(tmp_path) == [4, 8]


def test_going_back_to_an_earlier_step_forgets_the_best_of_the_branch_that_is_set_aside(tmp_path):
    attempt(job(tmp_path, 5, {"checkpoint.keep_best": 1, "checkpoint.keep": 9}))

    events = attempt(job(tmp_path, 2, {"checkpoint.keep_best": 1}), from_step=1)

    assert (of_kind(Saved, events)[-1].best, start_at(locate(tmp_path), "best").step) == (2, 2)


def test_patience_counts_across_a_resume_and_a_run_that_it_ended_stays_ended(tmp_path):
    patient = {"training.patience": 3}
    attempt(job(tmp_path, 5, patient))

    events = attempt(spec := job(tmp_path, 20, patient))

    assert (events[-1], steps_in(tmp_path)) == (Finished(6, stopped=False), [6])
    assert "The lowest evaluation loss was 0.04, at step 3, and 3 evaluations came after it." in notices(
        events
    )
    assert attempt(spec) == [Started(6), Finished(6, stopped=False)]
    for other in (
        job(tmp_path, 30, patient),
        job(tmp_path / "new", 20, patient | {"checkpoint.start_from.path": str(tmp_path)}),
    ):
        with pytest.raises(InputError, match=r"nothing to train.*Set training\.patience to 4 or more"):
            attempt(other)
    assert attempt(job(tmp_path, 20, {"training.patience": 5}))[-1] == Finished(8, stopped=False)


@pytest.mark.parametrize(
    ("target", "summary"), [(-1, "was 1, before training"), ("nan", "No evaluation loss was finite")]
)
def test_a_run_that_never_improves_on_its_start_ends_and_says_so(tmp_path, target, summary):
    events = attempt(job(tmp_path, 20, {"training.patience": 2, "task.args.target": target}))

    assert events[-1] == Finished(2, stopped=False)
    assert summary in notices(events)


def test_other_held_out_data_begins_the_comparison_anew(tmp_path):
    keys = {"checkpoint.keep_best": 1, "training.patience": 3}
    attempt(job(tmp_path, 5, keys))

    # Its lowest loss is 0.16, at step 9. The first data had 0.04.
    events = attempt(spec := job(tmp_path, 12, keys | {"task.args.target": 9.4}))

    assert "The held-out data or its loss has changed" in notices(events)
    assert (steps_in(tmp_path), start_at(locate(tmp_path), "best").step) == ([9, 12], 9)
    assert HeldOutSince(5) in events
    assert start_at(locate(tmp_path)).checkpoint.manifest().standing.since == 5
    # As for a worker that was killed just after its last save.
    assert attempt(spec) == [Started(12), HeldOutSince(5), Finished(12, stopped=False)]


def test_a_new_job_starts_from_the_best_step_or_a_named_one_and_is_told_what_there_is(tmp_path):
    def starting(name, path, chosen, **more):
        source = {"path": str(path), "step": chosen, **more}
        return attempt(job(tmp_path / name, 7, {"checkpoint.start_from": source}))

    attempt(job(run := tmp_path / "run", 6, {"checkpoint.keep_best": 2}))

    assert starting("best", run, "best", weights_only=True)[1] == Evaluated(pytest.approx(0.04, abs=1e-6))
    assert starting("fourth", run, 4)[0] == Started(4, is_borrowed=True)
    with pytest.raises(InputError, match=r"checkpoint\.start_from\.step: .* at step 5\. Use 3, 4 or 6"):
        starting("fifth", run, 5)
    with pytest.raises(InputError, match=r"checkpoint\.start_from\.step: .* the one checkpoint of step 4"):
        starting("one", step(run, 4), "best")


def test_without_an_evaluation_there_is_no_best(tmp_path):
    unevaluated = {"task.args.is_evaluated": False, "training.eval_every_steps": None}
    events = attempt(job(tmp_path, 2, unevaluated))

    assert (of_kind(Evaluated, events), of_kind(Saved, events)[0].best) == ([], None)
    with pytest.raises(InputError, match=r"step: no checkpoint in .* was evaluated.* Use 2, or train"):
        mw.restore(tmp_path, step="best")


@pytest.mark.parametrize("key", ["checkpoint.keep_best", "training.patience"])
def test_the_keys_are_refused_where_they_would_have_nothing_to_compare(key):
    with pytest.raises(InputError, match=rf"{key}: .* Set data\.eval or"):
        parse_job(tiny_document({key: 1}))
    with pytest.raises(InputError, match=rf"{key}: .* Set training\.eval_every_steps"):
        parse_job(tiny_document({key: 1, "data.eval_fraction": 0.1}))
    with pytest.raises(InputError, match="eval_batch"):
        load_task(job("unused", 1, {key: 1, "task.args.is_evaluated": False}))


@pytest.mark.slow
@pytest.mark.processes
def test_a_run_that_overfits_keeps_and_exports_its_best_step_after_a_killed_worker(tmp_path):
    (tmp_path / "train.txt").write_text("the quick brown fox jumps over a lazy dog")
    (tmp_path / "eval.txt").write_text("a dozy hare crept out of the wet black barn")
    document = tiny_document(
        {
            "data.train": str(tmp_path / "train.txt"),
            "data.eval": str(tmp_path / "eval.txt"),
            "training": {"steps": 10_000, "eval_every_steps": 4, "patience": 60, "precision": "f32"},
            "optimizer": {"learning_rate": 0.01, "schedule": "constant"},
            "checkpoint": {"directory": str(tmp_path / "run"), "every_steps": 20, "keep": 1, "keep_best": 1},
        }
    )
    (file := tmp_path / "job.json").write_text(json.dumps(document))
    command, directory = (
        [sys.executable, "-m", "meshwright_service.cli"],
        CheckpointDirectory(tmp_path / "run"),
    )
    train, rows = [*command, "train", file, "--json"], []
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}

    with subprocess.Popen(train, stdout=subprocess.PIPE, text=True, env=variables) as process:
        # The save of step 100 waits for that of step 80, so one past the best is committed by then.
        while not rows or rows[-1].get("step", 0) <= 100:
            rows.append(json.loads(process.stdout.readline()))
        for worker in psutil.Process(process.pid).children(recursive=True):
            worker.kill()
        rows += map(json.loads, process.stdout)
    killed_at = directory.starting_point().step
    assert process.returncode == 1
    rows += map(json.loads, subprocess.check_output(train, text=True, env=variables).splitlines())

    losses = {row["step"]: row["eval_loss"] for row in rows if row.get("step") and row.get("eval_loss")}
    best, end = min(losses, key=losses.get), max(losses)
    assert 0 < best < killed_at < end == best + 60 * 4
    assert losses[best] < math.log(257) - 1
    assert losses[end] > losses[best] + 1
    assert steps_in(directory.path) == [best, end]

    with_model(str(directory.path), lambda saved: export(saved, tmp_path / "out"), pytest.fail, step="best")
    short = {"training.steps": best, "checkpoint": {"directory": str(tmp_path / "short")}}
    attempt(resolve(resolve_resources(parse_job(apply_overrides(document, short)))))
    exported = load_file(tmp_path / "out" / "model.safetensors")["model.embed_tokens.weight"]
    np.testing.assert_allclose(exported, mw.restore(tmp_path / "short")["embedding"], atol=1e-5)
