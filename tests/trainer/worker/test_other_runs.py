"""A job whose directory holds a checkpoint already."""

import jax.numpy as jnp
import numpy as np
import pytest

import meshwright as mw
from meshwright.data.tokenizing import Share
from meshwright.launch.user_code import user_failure
from meshwright.spec import InputError, apply_overrides, check_change, parse_job
from meshwright.storage import CheckpointDirectory
from meshwright.training.schedule import learning_rate
from meshwright.worker.prepare import open_inputs, prepare
from tests.trainer.jobs import attempt, losses_of, tiny_job
from tests.trainer.tasks.runs import task_job


def weighted_task(weights, url):
    def loss(model, batch, keys):
        return jnp.sum(weights[0] * batch + weights["0"] * model["w"]), len(batch)

    return mw.Task(
        init=lambda key: {"w": jnp.ones(())}, loss=loss, batch=lambda rows: np.ones(len(rows), "f4")
    )


def with_password(password, host="example.invalid"):
    url = f"https://me:{password}@{host}/a.whl"
    return {"task.args.url": url, "environment.variables.URL": url, "environment.pip": [url]}


def job(directory, overrides=None, **mesh):
    settings = {"training.steps": 4, "task.args.weights": {0: 2, "0": 5}} | with_password("hunter2")
    settings |= overrides or {}
    return task_job(f"{__name__}:weighted_task", directory, settings, **mesh)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert losses_of(attempt(job(folder)))[1] == 7
    return folder


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        ({"task.args.weights.0": 3, "task.args.more": 1}, "task.args.more was left out, and is now 1."),
        ({"task.args.weights": {0: 2, "0": 6}}, "task.args.weights.0 was 5, and is now 6."),
        ({"task.args.weights": {0: 3, "0": 5}}, "task.args.weights.0 was 2, and is now 3."),
        ({"task.entry": "other:build"}, 'and is now "other:build".'),
        ({"optimizer.weight_decay": 0}, "optimizer.weight_decay was 0.1, and is now 0.0."),
        ({"training.batch_size": 16}, "training.batch_size was 8, and is now 16."),
        ({"training.precision": "bf16"}, 'training.precision was "auto", and is now "bf16".'),
        ({"environment.variables.MODE": "fast"}, "environment.variables.MODE differs."),
        ({"task.args.url": "x" * 900}, "task.args.url differs."),
        (with_password("hunter2", "other.invalid"), 'is now "https://[CREDENTIALS]@other.invalid/a.whl".'),
        ({"code": "/elsewhere"}, 'code was null, and is now "/elsewhere".'),
    ],
)
def test_another_job_is_told_what_differs_and_is_refused_with_no_step_left(run, overrides, difference):
    with pytest.raises(InputError, match=r"training\.steps: .* nothing to train.* Use 5 or more") as caught:
        prepare(job(run, overrides), None, None)
    assert difference in str(caught.value)

    assert difference in prepare(job(run, overrides | {"training.steps": 5}), None, None).notes[-1]


@pytest.mark.parametrize("overrides", [{"training.steps": 3}, {"checkpoint.start_from.path": "/other"}])
def test_a_job_with_fewer_steps_or_another_start_is_refused(run, overrides):
    with pytest.raises(InputError, match=f"at step 4 already.* {next(iter(overrides))} was"):
        prepare(job(run, overrides), None, None)


def test_the_same_job_ends_on_its_own_checkpoint_on_any_mesh(run):
    free = {"name": "again", "training.log_every_steps": 2, "checkpoint.keep": 9, "training.remat": "full"}
    assert prepare(job(run, free, fsdp=2), None, None).start.step == 4


@pytest.mark.parametrize("password", ["hunter2", "another"])
def test_credentials_make_no_other_job_since_the_manifest_has_none(run, password):
    assert "hunter2" not in str(CheckpointDirectory(run).checkpoints()[-1].manifest().spec)
    assert prepare(job(run, with_password(password)), None, None).start.step == 4


def test_a_full_spec_with_epochs_can_be_submitted_again_but_not_with_other_steps(tmp_path):
    def prepared(spec):
        return prepare(*open_inputs(spec, Share()), None).spec.document()

    shown = prepared(tiny_job({"training.epochs": 1, "checkpoint.directory": str(tmp_path)}))
    assert prepared(parse_job(shown)) == shown

    edited = apply_overrides(shown, {})
    edited["training"]["steps"] += 1
    with pytest.raises(InputError, match=r"training\.steps: training\.epochs comes to"):
        prepared(parse_job(edited))


def test_the_notice_about_the_schedule_gives_the_jump_in_the_rate(run):
    longer = {"optimizer": {"learning_rate": 0.5, "schedule": "linear"}, "training.steps": 9}
    assert "from 0.01 at step 4 to 0.275 at step 5." in prepare(job(run, longer), None, None).notes[1]
    assert "at step 3." in check_change(job(run), job(run, longer), step=2)[0]


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant", "wsd"])
def test_the_rate_in_a_notice_is_the_one_that_the_step_uses(schedule):
    spec = job("/unused", {"optimizer": {"schedule": schedule, "warmup_steps": 3}, "training.steps": 20})
    expected = learning_rate(spec, jnp.arange(1, 24)).tolist()
    assert [spec.optimizer.rate_at(step, 20) for step in range(1, 24)] == pytest.approx(expected, rel=1e-5)


def test_an_errors_text_is_reported_whole_so_that_a_secret_in_it_can_be_found():
    secret = "a" * 900 + "\n" + "b" * 20_000
    failure = user_failure(ValueError(secret), None)
    assert secret in failure.message
    assert secret in failure.traceback


@pytest.mark.parametrize("text", ["one", "one\ntwo", "\none\n"])
def test_the_first_line_of_an_error_has_its_place_and_the_advice(text):
    with pytest.raises(ModuleNotFoundError) as caught:
        raise ModuleNotFoundError(text)

    line = user_failure(caught.value, None).message.splitlines()[0]

    for part in ("ModuleNotFoundError", "one", "(test_other_runs.py, line", "environment.pip"):
        assert part in line
