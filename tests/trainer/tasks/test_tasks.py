import math

import jax
import numpy as np
import pytest

import meshwright as mw
from meshwright.spec import InputError
from meshwright.storage import CheckpointDirectory, CheckpointError
from tests.trainer.jobs import attempt, batches_for, program_for, tiny_document
from tests.trainer.sharding.trees import assert_same_tree, batch_and_model_mesh, mixed_tree, shard_shape
from tests.trainer.tasks import models
from tests.trainer.tasks.runs import curves, rows_of, task_job


@pytest.fixture(scope="module")
def plain_on_one_device(tmp_path_factory):
    return attempt(task_job("plain_task", tmp_path_factory.mktemp("plain")))


@pytest.mark.parametrize(
    ("task", "mode"),
    [
        ("split_task", "auto"),
        ("split_task", "explicit"),
        ("split_task", "manual"),
        ("collective_task", "manual"),
        ("operations_task", "explicit"),
        ("operations_task", "manual"),
    ],
)
def test_a_task_follows_one_device_in_each_mode_with_the_same_keys(plain_on_one_device, tmp_path, task, mode):
    overrides = {"parallelism.mode": mode, "training.microbatch_size": 1}

    events = attempt(task_job(task, tmp_path, overrides, data=2, fsdp=2, tensor=2))

    np.testing.assert_allclose(curves(events), curves(plain_on_one_device), atol=1e-4)
    first, *_, last = rows_of(events)
    assert last.eval_loss == pytest.approx(rows_of(plain_on_one_device)[-1].eval_loss, abs=1e-4)
    assert first.metrics == pytest.approx({"y": models.points(np.arange(8))["y"].mean()}, abs=1e-6)
    assert last.metrics["eval_y"] == pytest.approx(models.points(np.arange(19))["y"].mean(), abs=1e-6)


def test_an_ambiguous_product_raises_in_explicit_mode_only(tmp_path):
    def trace(mode):
        return program_for(
            task_job("ambiguous_task", tmp_path, {"parallelism.mode": mode}, tensor=2)
        ).trace_step()

    trace("auto")
    with pytest.raises(Exception, match="ambiguous") as caught:
        trace("explicit")
    assert caught.typename == "ShardingTypeError"


@pytest.mark.parametrize("mode", ["auto", "manual"])
def test_given_weights_stay_frozen_without_moments_and_batch_norm_keeps_its_averages(tmp_path, mode):
    arguments = {"axis_name": ["data", "fsdp"]} if mode == "manual" else {}
    overrides = {"training.steps": 1, "parallelism.mode": mode, "task.args": arguments}
    spec = task_job("linen_task", tmp_path, overrides, fsdp=4)
    program = program_for(spec)
    kernel = np.asarray(program.init()["parameters.params.Dense_0.kernel"])
    attempt(spec)

    restored = mw.restore(tmp_path)

    np.testing.assert_array_equal(restored["params"]["head"]["kernel"], 0.25)
    assert not np.allclose(restored["params"]["Dense_0"]["kernel"], kernel)
    moments = [
        name for name in CheckpointDirectory(tmp_path).starting_point().manifest().arrays if "first" in name
    ]
    assert len(moments) == 4
    assert not any("head.kernel" in name or "batch_stats" in name for name in moments)
    hidden = np.asarray(next(batches_for(program))["x"]) @ kernel
    np.testing.assert_allclose(
        restored["batch_stats"]["BatchNorm_0"]["mean"], hidden.mean(axis=0) / 2, atol=1e-6
    )
    np.testing.assert_allclose(
        restored["batch_stats"]["BatchNorm_0"]["var"], (1 + hidden.var(axis=0)) / 2, atol=1e-5
    )


def test_equinoxs_state_is_kept_and_not_trained(tmp_path):
    attempt(task_job("equinox_state_task", tmp_path))

    norm, state = mw.restore(tmp_path, like=models.equinox_state_task().init(None))

    mean, _ = state.get(norm.batch_state_index)
    np.testing.assert_allclose(mean, 5 * (1 - 0.99**12), atol=0.05)


@pytest.mark.parametrize("how", ["loss", "state"])
def test_devices_that_stray_apart_in_manual_mode_fail_the_job_before_it_saves(tmp_path, how):
    spec = task_job(
        "straying_task", tmp_path, {"task.args.how": how, "parallelism.mode": "manual"}, data=2, tensor=2
    )

    with pytest.raises(InputError, match="devices that should agree do not"):
        attempt(spec)

    assert not CheckpointDirectory(tmp_path).checkpoints()


def test_a_tree_of_every_kind_goes_through_checkpoints_unchanged(tmp_path):
    attempt(task_job("mixed_task", tmp_path, {"training.steps": 3}, fsdp=4))
    resumed = attempt(task_job("mixed_task", tmp_path, {"training.steps": 6}, data=2))
    whole = attempt(task_job("mixed_task", tmp_path / "whole", {"training.steps": 6}))
    like = {"w": np.zeros(8, "f4"), "rest": mixed_tree()}

    restored = mw.restore(tmp_path, batch_and_model_mesh(), like=like)

    assert_same_tree(restored["rest"], like["rest"])
    assert shard_shape(restored["rest"]["numpy"][0]) == (16, 512)
    np.testing.assert_allclose(curves(resumed), curves(whole)[3:], atol=1e-5)
    assert math.isnan(rows_of(resumed)[0].learning_rate)
    nested = mw.restore(CheckpointDirectory(tmp_path).starting_point().path)["rest"]
    assert_same_tree(
        [nested["a.b/c"], nested["ranks"][3], nested["keys"]],
        [like["rest"]["a.b/c"], like["rest"]["ranks"][3], like["rest"]["keys"]],
    )
    with pytest.raises(CheckpointError, match=r"parameters\.w is float32\[8\] there, and float32\[9\] here"):
        mw.restore(tmp_path, like=like | {"w": np.zeros(9, "f4")})


def test_a_task_reads_the_jobs_text_in_bf16_and_keeps_tied_weights_and_its_random_stream(tmp_path):
    overrides = {"data": tiny_document()["data"], "training.precision": "bf16", "training.microbatch_size": 2}

    events = attempt(task_job("text_task", tmp_path, overrides, fsdp=2))

    model = mw.restore(tmp_path, like=models.Bigram(jax.random.key(0)))
    assert model.embed.embedding is model.unembed.embedding
    assert model.embed.embedding.dtype == np.float32
    assert model.dropout.rngs.count[...] == 12 * 2
    assert curves(events)[-1, 1] < curves(events)[0, 1] - 0.05


@pytest.mark.parametrize(
    ("entry", "args", "message"),
    [
        ("absent:build", {}, "task.entry: there is no module absent"),
        ("absent", {}, "has no function absent"),
        ("linen_task", {"width": 3}, "task.args: .* unexpected keyword argument 'width'"),
        ("os:getcwd", {}, r"task.entry: it returned a str\. Return meshwright\.Task"),
        ("collective_task", {}, "parallelism.mode: the task has its own collectives"),
        ("faulty_task", {"fault": "mean"}, "the sum of the losses and their count, and not a mean"),
        ("faulty_task", {"fault": "unsummed"}, r"total has the shape \(8,\)"),
        ("faulty_task", {"fault": "batch"}, r"Task\.batch: for \d rows, x is float64\[3, 8\]"),
        (
            "faulty_task",
            {"fault": "unknown weight"},
            "the model has no array upp. Its paths are like down, up",
        ),
        ("faulty_task", {"fault": "misshapen weight"}, r"up is \(16, 8\), and \(8, 16\) in the model"),
        ("faulty_task", {"fault": "frozen"}, "the model has no array to train"),
        ("faulty_task", {"fault": "ragged"}, r"a row of ids is \(8,\) here, and \(1,\) in row 0"),
        ("faulty_task", {"fault": "state"}, "it changes up, which is trained"),
        ("faulty_task", {"fault": "optimizer"}, "expected an Optax optimizer, got a str"),
        ("faulty_task", {"fault": "no batch"}, "data: give data.train, or give the task a batch function"),
    ],
)
def test_a_mistake_in_a_task_is_named(tmp_path, entry, args, message):
    with pytest.raises(InputError, match=message):
        attempt(task_job(entry, tmp_path, {"task.args": args}))
