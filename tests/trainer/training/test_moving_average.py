"""`training.ema_decay`. In the task, the weight is n after step n."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import meshwright as mw
from meshwright.events import Evaluated, Step
from meshwright.inference.export import export
from meshwright.spec.default_choices import same_work
from meshwright.worker.prepare import prepare
from tests.trainer.checkpoint.test_recovery import of_kind
from tests.trainer.jobs import attempt, program_for, tiny_job
from tests.trainer.models.test_export import one_device, opened
from tests.trainer.planning.test_jobs import decide, llama
from tests.trainer.training.test_best import job

HALF = {"training.ema_decay": 0.5}


def average(values, decay):
    return np.average(np.stack(values), axis=0, weights=decay ** np.arange(len(values))[::-1])


def weights_in(directory):
    """The averaged weight and the trained one."""
    return [float(mw.restore(directory, ema=ema)["w"]) for ema in (True, False)]


def test_the_average_is_what_is_evaluated_owes_nothing_to_the_start_and_goes_through_a_resume(tmp_path):
    events = attempt(job(tmp_path, 2, HALF)) + attempt(job(tmp_path, 5, HALF))

    expected = [average(range(1, last + 1), 0.5) for last in range(1, 6)]
    assert of_kind(Evaluated, events) == [Evaluated(pytest.approx(3.2**2))]
    losses = [row.eval_loss for row in of_kind(Step, events)]
    assert losses == pytest.approx([(x - 3.2) ** 2 for x in expected], abs=1e-5)
    assert weights_in(tmp_path) == pytest.approx([expected[-1], 5])


def test_a_resume_may_add_change_and_drop_it(tmp_path):
    attempt(job(tmp_path, 2))
    assert (
        "training.ema_decay was left out, and is now 0.5"
        in prepare(job(tmp_path, 4, HALF), None, None).notes[-1]
    )

    attempt(job(tmp_path, 4, HALF))
    assert weights_in(tmp_path) == pytest.approx([average([3, 4], 0.5), 4])

    attempt(job(tmp_path, 5, {"training.ema_decay": 0.9}))
    shares = [0.5 * 0.5 * 0.9, 0.5 * 0.9, 0.1]
    assert weights_in(tmp_path) == pytest.approx([np.average([3, 4, 5], weights=shares), 5])

    attempt(job(tmp_path, 6))
    assert weights_in(tmp_path) == [6, 6]


def test_weights_only_takes_the_average_and_begins_a_new_one(tmp_path):
    attempt(job(tmp_path / "run", 3, HALF))
    source, begun = {"path": str(tmp_path / "run"), "weights_only": True}, average([1, 2, 3], 0.5)

    attempt(job(tmp_path / "new", 2, HALF | {"checkpoint.start_from": source}))

    assert weights_in(tmp_path / "new") == pytest.approx([begun + average([1, 2], 0.5), begun + 2])


def test_weights_in_16_bits_are_averaged_in_32_and_come_back_in_their_own_type(tmp_path):
    attempt(
        job(
            tmp_path,
            200,
            {"training.ema_decay": 0.999, "training.eval_every_steps": 200, "task.args.dtype": "bfloat16"},
        )
    )

    weight = mw.restore(tmp_path)["w"]

    assert weight.dtype == jax.numpy.bfloat16
    assert float(weight) == pytest.approx(average(range(1, 201), 0.999), abs=0.25)


@pytest.mark.slow
def test_lora_on_a_mesh_averages_its_adapter_in_shards_and_exports_and_samples_that(tmp_path):
    settings = {"model.lora": {"rank": 2, "alpha": 2, "targets": ["up"]}, "optimizer.learning_rate": 0.05}
    settings |= {
        "training.steps": 3,
        "checkpoint.every_steps": 1,
        "checkpoint.directory": str(tmp_path / "run"),
    }
    spec = tiny_job(settings | HALF, fsdp=2, tensor=2)
    abstract = program_for(spec).states.abstract

    attempt(spec)

    assert {
        name: x.sharding.shard_shape(x.shape) for name, x in abstract.items() if name.startswith("ema.")
    } == {
        "ema.layers.mlp.up_lora_a": (2, 16, 2),
        "ema.layers.mlp.up_lora_b": (2, 2, 24),
    }
    trained = [mw.restore(tmp_path / "run", step=step, ema=False)["layers"]["mlp"] for step in (1, 2, 3)]
    down, up = (average([each[f"up_lora_{x}"] for each in trained], 0.5) for x in "ab")
    assert np.abs(up - trained[-1]["up_lora_b"]).max() > 1e-3
    export(saved := opened(tmp_path / "run"), tmp_path / "out")
    exported = load_file(tmp_path / "out" / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    np.testing.assert_allclose(exported.T, trained[0]["up"][1] + down[1] @ up[1], atol=1e-6)
    np.testing.assert_allclose(saved.on(one_device()).layers.mlp.up_lora_b[...], up, atol=1e-6)


def test_the_plan_counts_each_devices_share_of_it_and_a_resume_that_adds_it_is_planned_again():
    fixed = {"parallelism.mesh": {"fsdp": 16}, "training.remat": "full", "training.microbatch_size": 1}
    plain, averaged = (decide(llama(fixed | each)) for each in ({}, HALF))

    share = 4 * plain.spec.model.parameter_count / 16
    assert averaged.plan.peak_bytes - plain.plan.peak_bytes == pytest.approx(share, rel=0.01)
    assert not same_work(plain.spec, averaged.spec)
