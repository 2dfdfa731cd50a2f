"""Plans for tasks that are not a plain stack of layers."""

import jax
import numpy as np
import pytest

from meshwright.objectives import load_task
from meshwright.spec import InputError, parse_job, resolve_resources
from meshwright.training.planning.plan import plan_job
from tests.trainer.jobs import attempt
from tests.trainer.planning import tasks
from tests.trainer.tasks.runs import curves, rows_of, task_document, task_job

NET = "tests.trainer.planning.tasks:net"
V5E = {"resources": {"accelerator": "v5e", "topology": "2x2"}}


def decide(folder, overrides=None, **arguments):
    document = task_document(NET, folder, {"task.args": arguments, **V5E, **(overrides or {})})
    spec = resolve_resources(parse_job(document))
    return plan_job(spec, load_task(spec))


@pytest.mark.parametrize(("turn", "work"), [("two views", 2), ("noise", 1), ("switch", 11 / 8)])
def test_rows_are_followed_and_only_the_dearest_branch_counts(tmp_path, turn, work):
    plain, turned = (decide(tmp_path, turn=name, width=128, tokens=512).plan for name in ("", turn))

    assert turned.flops == pytest.approx(work * plain.flops, rel=0.01)


@pytest.mark.parametrize("axis", ["data", "fsdp"])
def test_a_recurrent_weight_travels_once_and_not_at_every_trip(tmp_path, axis):
    plan = decide(tmp_path, {f"parallelism.mesh.{axis}": 4}, turn="recurrent", width=512, tokens=256).plan

    assert plan.collective_bytes < 3 * (3 * 512 * 512 * 4)


def test_a_callback_does_not_keep_a_task_from_being_refused_and_the_advice_can_be_followed(tmp_path):
    arguments = {"turn": "callback", "width": 49152, "rules": {".": ["fsdp", "tensor"]}}
    small_batch = {"training.batch_size": 4}

    assert "resources.topology: 2x4 " in decide(tmp_path, small_batch, **arguments).refusal
    assert decide(tmp_path, small_batch | {"resources.topology": "2x4"}, **arguments).plan.fits


def test_a_batch_that_only_tensor_could_split_is_refused_for_a_task_with_no_use_for_it(tmp_path):
    with pytest.raises(InputError, match=r"training\.batch_size: 2 rows cannot be split over 4"):
        decide(tmp_path, {"training.batch_size": 2})


@pytest.mark.slow
def test_a_plan_does_not_cut_the_last_evaluation_batch(tmp_path):
    def eval_loss(devices):
        overrides = {"resources": {"accelerator": "cpu", "devices_per_host": devices}, "training.steps": 1}
        return rows_of(attempt(decide(tmp_path / str(devices), overrides, turn="contrast").spec))[
            -1
        ].eval_loss

    assert eval_loss(4) == pytest.approx(eval_loss(1), rel=1e-5)


@pytest.mark.slow
def test_a_custom_derivative_may_close_over_the_batch_but_not_under_remat(tmp_path):
    def run(name, overrides=None, **mesh):
        overrides = {"task.args.turn": "closure", "training.steps": 2, **(overrides or {})}
        return curves(attempt(task_job(NET, tmp_path / name, overrides, **mesh)))

    np.testing.assert_allclose(run("split", fsdp=2), run("whole"), rtol=1e-5)
    with pytest.raises(InputError, match=r"training\.remat: a custom derivative"):
        run("remat", {"training.remat": "full"})
    assert decide(tmp_path, {"training.batch_size": 1024}, turn="closure", width=512, tokens=8192).plan.fits


@pytest.mark.slow
def test_under_remat_a_callback_runs_once(tmp_path):
    tasks.calls.clear()
    attempt(
        task_job(NET, tmp_path, {"task.args.turn": "callback", "training.remat": "full", "training.steps": 3})
    )
    jax.effects_barrier()

    assert len(tasks.calls) == 3 + 2  # It is evaluated before the first step and after the last.


@pytest.mark.parametrize("mode", ["auto", "manual"])
def test_microbatches_are_chosen_only_for_a_task_whose_state_they_would_not_change(tmp_path, mode):
    job = {"task.entry": "tests.trainer.planning.tasks:averaged_net", "parallelism.mode": mode}

    def plan(is_updated, overrides=None):
        settings = job | {"training.batch_size": 1024} | (overrides or {})
        return decide(tmp_path, settings, is_updated=is_updated, width=1024, tokens=8192)

    frozen, updated, asked = plan(False), plan(True), plan(True, {"training.microbatch_size": 8})

    assert frozen.spec.microbatches > 1
    assert (updated.spec.microbatches, updated.plan.fits) == (1, False)
    assert any("give training.microbatch_size" in note for note in updated.plan.notes)
    assert (asked.spec.microbatches, asked.plan.fits) == (32, True)
