"""What the planner chooses for a job, and what it says of it."""

import itertools
import re
import types
from unittest import mock

import jax
import pytest

from meshwright.events import FailureCode, Notice, Planned, Prepared
from meshwright.launch import Assignment
from meshwright.objectives import load_task
from meshwright.planner.compiled.work import count_work
from meshwright.spec import JobPlan, apply_overrides, parse_job, resolve, resolve_resources
from meshwright.spec.default_choices import carry_over, needs_plan
from meshwright.training.planning.plan import plan_job
from meshwright.worker.actions import carry_out
from meshwright.worker.failures import WorkerFailure
from meshwright.worker.planning import settle
from meshwright.worker.prepare import prepare
from tests.trainer.jobs import attempt, losses_of, program_for, tiny_document, tiny_job
from tests.trainer.tasks.runs import task_document, task_job

GIB = 2**30
WHOLE_ROWS = {"data.sequence_length": 8191}
"""No mesh can split this length."""


def llama(overrides=None):
    document = {
        "model": {"preset": "llama3.1-8b"},
        "data": {"train": "builtin:random", "sequence_length": 8192},
        "training": {"steps": 1000, "batch_size": 16},
        "resources": {"accelerator": "v6e", "topology": "4x4"},
    }
    return apply_overrides(document, overrides or {})


def spec_of(document):
    return resolve_resources(parse_job(document))


def decide(document):
    spec = carry_over(spec_of(document))
    return plan_job(spec, load_task(spec))


def test_a_large_model_gets_fsdp_and_remat_and_nothing_is_allocated():
    before = sum(array.nbytes for array in jax.live_arrays())
    decision = decide(llama())
    plan, spec = decision.plan, decision.spec

    assert (spec.mesh.fsdp, spec.training.remat, spec.training.microbatch_size) == (16, "attended", 1)
    assert (plan.fits, plan.notes, decision.refusal) == (True, (), None)
    assert plan.memory["parameters"] == pytest.approx(4 * spec.model.parameter_count / 16, rel=1e-3)
    assert plan.memory["optimizer"] == pytest.approx(2 * plan.memory["parameters"], rel=1e-6)
    assert sum(plan.memory.values()) == plan.peak_bytes
    assert plan.total_seconds == pytest.approx(1000 * plan.step_seconds)
    assert 0.3 < plan.mfu < 0.75
    assert "more of the forward pass twice" in next(x.why for x in plan.alternatives if x.remat == "full")
    # With every policy open, the other policies crowd out the other meshes.
    others = decide(llama(WHOLE_ROWS | {"training.remat": "full"})).plan.alternatives
    assert "waits longer on collectives over tensor" in next(x.why for x in others if x.mesh["tensor"] == 2)
    assert "more than a device has" in next(x.why for x in plan.alternatives if x.remat == "none")
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 2**20


def test_a_large_batch_gets_the_largest_microbatch_that_fits():
    document = llama({"training.batch_size": 512, "parallelism.mesh.fsdp": 16, "training.remat": "full"})
    plan = decide(document).plan

    assert plan.fits
    assert 1 < plan.microbatch_size < 32
    assert not decide(
        apply_overrides(document, {"training.microbatch_size": 2 * plan.microbatch_size})
    ).plan.fits


def test_few_tokens_get_tensor_parallelism_and_only_data_crosses_slices():
    overrides = {"data.sequence_length": 128, "resources.slices": 2, "training.batch_size": 32}
    plan = decide(llama(overrides)).plan

    assert plan.mesh["tensor"] > 1
    assert all(way.mesh["data"] % 2 == 0 for way in (plan, *plan.alternatives))


@pytest.mark.slow
def test_a_job_that_cannot_fit_is_refused_with_the_smallest_request_that_does():
    document = llama(WHOLE_ROWS | {"model.preset": "llama3.1-70b", "training.batch_size": 256})
    decision = decide(document)

    assert not decision.plan.fits
    assert "smallest request that fits is resources.topology: 8x8 (64 chips," in decision.refusal
    least = decide(apply_overrides(document, {"resources.topology": "8x8"})).plan
    assert (least.fits, least.remat) == (True, "offload")
    assert not decide(apply_overrides(document, {"resources.topology": "4x8"})).plan.fits


def test_each_remat_policy_gives_time_for_memory():
    policies = ["none", "projections", "attention", "full", "offload"]
    plans = [decide(llama({"training.remat": x, "parallelism.mesh.fsdp": 16})).plan for x in policies]

    for faster, smaller in itertools.pairwise(plans):
        assert faster.step_seconds < smaller.step_seconds
        assert faster.peak_bytes > smaller.peak_bytes
    # A block's input is 8,192 tokens of width 4,096 in bf16, and there are 32.
    assert plans[-2].peak_bytes - plans[-1].peak_bytes == pytest.approx(2 * GIB, rel=0.05)


@pytest.mark.slow
def test_a_choice_that_keeps_a_job_from_fitting_is_named():
    assert (
        "devices_per_host: 4) without training.remat,"
        in decide(llama(WHOLE_ROWS | {"training.remat": "none"})).refusal
    )
    large = {"model.preset": "llama3.1-70b", "training.batch_size": 256, "resources.topology": "8x8"}
    assert (
        "without training.remat, at" in decide(llama(WHOLE_ROWS | large | {"training.remat": "full"})).refusal
    )


def test_a_gpu_of_unknown_memory_does_not_offload():
    assert decide(llama({"resources": {"accelerator": "gpu", "devices_per_host": 8}})).plan.remat == "full"


@pytest.mark.slow
def test_a_scan_with_several_blocks_offloads_each_ones_input_and_holds_no_more_gradients():
    def peak(remat, **pattern):
        model = {"family": "gemma3", "layers": 12, "width": 4096, "heads": 32, "vocab_size": 1024} | pattern
        gpus = {"resources": {"accelerator": "h100", "devices_per_host": 8}, "parallelism.mesh.fsdp": 8}
        return decide(llama(gpus | {"model": model, "training.remat": remat})).plan.peak_bytes

    # A trip of three blocks holds two more inputs, of 1/8 GiB each. All twelve take 1.5 GiB.
    for remat in ("full", "offload"):
        assert 0 <= peak(remat, global_layers=[2, 5, 8, 11]) - peak(remat, global_layers=[]) < 0.3 * GIB


def test_what_remat_keeps_on_gpus_is_split_along_the_sequence():
    gpus = {"resources": {"accelerator": "h100", "devices_per_host": 8}, "parallelism.mesh.tensor": 8}
    attention, full, offload = (
        decide(llama(gpus | {"training.remat": remat, "training.microbatch_size": 8})).plan.peak_bytes
        for remat in ("attention", "full", "offload")
    )

    # The inputs take 2 GiB. So do the queries and the outputs, and the keys and values a quarter each.
    assert full - offload == pytest.approx(2 * GIB, rel=0.1)
    assert attention - full == pytest.approx(5 * GIB, rel=0.15)


def test_on_gpus_the_limit_is_the_pool_and_near_it_a_job_is_only_warned_about():
    def with_pool(fraction):
        variables = {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(fraction)}
        resources = {"accelerator": "h100", "devices_per_host": 8}
        fixed = {"training.remat": "full", "training.microbatch_size": 2, "parallelism.mesh.fsdp": 8}
        return decide(llama({"resources": resources, "environment.variables": variables, **fixed}))

    roomy = with_pool(0.9).plan
    needed = 0.9 * roomy.peak_bytes / roomy.limit_bytes
    under, over, far_over = (with_pool(round(needed * factor, 4)) for factor in (1.04, 0.96, 0.8))

    assert 70 * GIB < roomy.limit_bytes < 72 * GIB
    assert (under.plan.fits, under.refusal, over.plan.fits, over.refusal) == (True, None, False, None)
    assert all("--compile" in decision.plan.notes[0] for decision in (under, over))
    assert "--force" in far_over.refusal


@pytest.mark.parametrize(
    ("mesh", "training"),
    [
        ({"fsdp": 4}, {"remat": "full"}),
        pytest.param(
            {"data": 2, "tensor": 2}, {"remat": "none", "microbatch_size": 2}, marks=pytest.mark.slow
        ),
    ],
)
def test_the_work_is_what_the_compiler_makes_of_the_step(mesh, training):
    model = {"layers": 3, "width": 128, "heads": 4, "kv_heads": 2, "mlp_width": 256, "vocab_size": 256}
    overrides = {"model": model, "data.sequence_length": 64} | {
        f"training.{k}": v for k, v in training.items()
    }
    spec = tiny_job(overrides, **mesh)
    plan = plan_job(spec, load_task(spec)).plan
    compiled = program_for(spec).trace_step().lower().compile()

    assert plan.flops == pytest.approx(count_work(compiled).flops, rel=0.02)
    assert plan.collective_bytes == pytest.approx(count_work(compiled).collective_bytes, rel=0.3)
    state = plan.memory["parameters"] + plan.memory["optimizer"]
    assert state == pytest.approx(compiled.memory_analysis().alias_size_in_bytes, rel=1e-3)


def test_a_task_gets_remat_and_then_microbatches_as_its_activations_grow(tmp_path):
    def plan(rows):
        overrides = {
            "task.args": {"width": 512, "layers": 8, "tokens": 16384},
            "training.batch_size": 4 * rows,
            "resources": {"accelerator": "v5e", "topology": "2x2"},
        }
        return decide(task_document("deep_task", tmp_path, overrides)).plan

    small, medium, large = plan(1), plan(16), plan(256)

    assert [(way.remat, way.microbatch_size) for way in (small, medium)] == [("none", 1), ("full", 16)]
    assert all(way.fits and way.mesh["tensor"] == 1 for way in (small, medium, large))
    assert "only part of the batch" in medium.alternatives[-1].why
    assert large.microbatch_size < 256
    assert "batch norm" in large.notes[-1]


@pytest.mark.parametrize("form", ["scanned", pytest.param("jitted", marks=pytest.mark.slow)])
def test_a_task_moves_its_weights_and_not_its_activations_as_planned(tmp_path, form):
    arguments = {"width": 128, "layers": 2, "tokens": 2048, "form": form}
    spec = task_job("deep_task", tmp_path, {"task.args": arguments}, fsdp=4)
    compiled = program_for(spec).trace_step().lower().compile()

    # The CPU compiler may write a reduce-scatter as an all-reduce, which sends twice as much.
    assert count_work(compiled).collective_bytes < 2 * plan_job(spec, load_task(spec)).plan.collective_bytes


def test_a_task_is_offered_tensor_only_if_its_rules_use_it(tmp_path):
    def tensor_sizes(entry):
        plan = decide(task_document(entry, tmp_path, {"resources.devices_per_host": 2})).plan
        return {way.mesh["tensor"] for way in (plan, *plan.alternatives)}

    assert (tensor_sizes("plain_task"), tensor_sizes("split_task")) == ({1}, {1, 2})


def test_planning_leaves_no_stand_in_for_attention_in_a_jitted_helper(tmp_path):
    spec = task_job("attention_task", tmp_path / "planned", {"training.steps": 2})
    plan_job(spec, load_task(spec))
    after_planning = losses_of(attempt(spec))
    jax.clear_caches()

    assert after_planning == losses_of(attempt(spec.replace("checkpoint", directory=str(tmp_path / "not"))))


def test_only_force_lets_a_job_that_cannot_fit_go_on(tmp_path):
    spec = spec_of(llama(WHOLE_ROWS | {"training.remat": "none", "checkpoint.directory": str(tmp_path)}))
    preparation, task, events = prepare(spec, None, None), load_task(spec), []

    with pytest.raises(
        WorkerFailure, match=r"needs about .* GiB a device, and each v6e has 31.24 GiB"
    ) as refusal:
        settle(preparation, task, False, events.append)
    forced = settle(preparation, task, True, events.append)

    assert refusal.value.code == FailureCode.DOES_NOT_FIT
    assert [type(event) for event in events] == [Planned, Planned]
    assert JobPlan.model_validate(events[1].plan).mesh == forced.mesh.sizes


def test_a_job_that_has_anothers_layout_is_not_planned_again(tmp_path):
    """Its vocabulary is too large for it to go without a plan."""
    settings = {"model.vocab_size": 2**21, "training.remat": "none", "training.microbatch_size": 4}
    spec, events = tiny_job(settings | {"checkpoint.directory": str(tmp_path)}), []

    with mock.patch("meshwright.worker.planning.use_virtual_devices"):
        for is_planned in (False, True):
            assignment = Assignment("prepare", spec.document(), is_planned=is_planned)
            carry_out(spec, assignment, types.SimpleNamespace(report=events.append))

    first, second = (event for event in events if isinstance(event, Prepared))
    assert [type(x) for x in events if isinstance(x, Planned | Prepared)] == [Planned, Prepared, Prepared]
    assert first == second


def test_a_task_for_one_mesh_only_goes_on_without_a_plan(tmp_path):
    spec = task_job("one_mesh_task", tmp_path, {"parallelism.mode": "manual"}, tensor=2)
    events = []

    assert settle(prepare(spec, None, None), load_task(spec), False, events.append) == spec
    assert [type(event) for event in events] == [Notice]
    assert re.match("The task cannot be traced on one device.*reshape", events[0].text)


def test_a_plan_is_skipped_for_a_small_job_with_its_mesh_and_for_the_same_work_again():
    large, four = spec_of(llama()), {"resources.devices_per_host": 4}
    previous = resolve(large).replace("training", remat="full", microbatch_size=1)

    assert not needs_plan(spec_of(tiny_document()))
    assert not needs_plan(spec_of(tiny_document(four | {"parallelism.mesh.data": 4})))
    assert needs_plan(spec_of(tiny_document(four)))
    assert needs_plan(previous)
    assert not needs_plan(large, previous)
    assert resolve(large, previous).document() == previous.document()
    for change in ({"training.batch_size": 32}, {"parallelism.mesh": {"data": 2, "fsdp": 8}}):
        assert needs_plan(spec_of(llama(change)), previous)
        assert carry_over(spec_of(llama(change)), previous).training.remat == "auto"


def test_on_gpus_one_row_needs_less_than_two_and_the_plan_names_its_kernel_and_a_range():
    long_rows = {
        "resources": {"accelerator": "h100", "devices_per_host": 8},
        "data.sequence_length": 131072,
        "parallelism.mesh.tensor": 8,
        "training.remat": "offload",
    }
    one, two = (
        decide(llama(long_rows | {"training.batch_size": rows, "training.microbatch_size": rows})).plan
        for rows in (1, 2)
    )

    assert one.peak_bytes < two.peak_bytes
    assert one.flops == pytest.approx(two.flops / 2)
    assert one.fastest_step_seconds < one.step_seconds < one.slowest_step_seconds
    is_old = jax.__version_info__ < (0, 11, 2)
    assert (one.attention_kernel, one.precision) == ("xla-tiled" if is_old else "cudnn-packed", "bf16")
    assert any("needs JAX 0.11.2" in note for note in one.notes) == is_old
