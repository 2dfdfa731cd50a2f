"""The GPU compiler's own programs, for GPUs that are not here. Each compile takes most of a minute."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.post_training.gpu_memory import planned
from meshwright.planner.compiled.work import count_text
from meshwright.spec import apply_overrides, parse_job, resolve, resolve_resources
from tests.trainer.jobs import one_of_every_mode
from tests.trainer.training.hlo import shapes

pytestmark = [pytest.mark.cuda_compiler, pytest.mark.processes]

GIB = 2**30
LLAMA_8B = {
    "model": {"preset": "llama3.1-8b"},
    "data": {"train": "builtin:random", "sequence_length": 8192},
    "training": {"steps": 1000, "batch_size": 8, "precision": "bf16", "remat": "full"},
    "parallelism": {"mesh": {"fsdp": 8}},
    "resources": {"accelerator": "h100", "hosts": 1, "devices_per_host": 8},
}


def compiled(tmp_path, overrides):
    """The program's text, and its peak."""
    spec = resolve(resolve_resources(parse_job(apply_overrides(LLAMA_8B, overrides))))
    command = ["-m", "benchmarks.compiled_step.ours", tmp_path / "result", json.dumps(spec.document())]
    subprocess.run(
        [sys.executable, *command], check=True, env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    )
    result = json.loads((tmp_path / "result").read_text())
    return result["text"], result["peak_bytes"]


def collectives(text, kind):
    """The type and elements of each array that such a collective gives."""
    results = " ".join(re.findall(rf"= (.*?) {kind}(?:-start)?\(", text))
    return {
        (dtype, math.prod(shapes(array)[0]))
        for array, dtype in re.findall(r"(\b([a-z]+\d+)\[[\d,]*\])", results)
    }


def test_the_8b_step_is_lean_overlapped_and_linear_in_the_length(tmp_path):
    # No other size in the model is a multiple of this length.
    length = 8320
    text, peak = compiled(tmp_path, {"data.sequence_length": length})
    work = count_text(text)

    assert "stand_in_for__cudnn$fmhaSoftmaxBackward" in text
    assert not [shape for shape in shapes(text) if math.prod(shape) % length**2 == 0 and math.prod(shape)]
    assert peak < 19.9 * GIB
    assert work.exposed_bytes < 0.05 * work.collective_bytes < 0.05 * 36 * GIB
    assert not [shape for shape in shapes(text) if sorted(shape) == [4096, 128256]]


@one_of_every_mode("explicit")
def test_over_many_hosts_the_sequence_split_scatters_and_gradients_travel_as_f32(tmp_path, mode):
    overrides = {"parallelism": {"mesh": {"fsdp": 64, "tensor": 2}, "mode": mode}, "training.batch_size": 64}
    text, _ = compiled(tmp_path, overrides | {"resources.hosts": 16, "resources.accelerator": "b200"})

    scattered = collectives(text, "reduce-scatter")
    stream, matrix = 8192 * 4096 // 2, 4096 * 14336 // 128
    assert {("bf16", stream), ("f32", matrix)} <= scattered
    assert ("bf16", matrix) not in scattered
    work = count_text(text)
    assert work.by_kind["all-reduce"] < 0.02 * work.collective_bytes


def test_microbatches_and_the_sequence_split_cost_what_the_planner_says(tmp_path):
    """Left alone, the compiler holds two microbatches at once, and runs attention a third time."""
    job, mesh = tmp_path / "job.json", {"parallelism.mesh": {"fsdp": 2, "tensor": 4}}
    job.write_text(
        json.dumps(
            apply_overrides(LLAMA_8B, mesh | {"training.microbatch_size": 2, "training.remat": "attention"})
        )
    )
    plan = plan_of(job)

    assert plan["peak_bytes"] == pytest.approx(plan["compiled_peak_bytes"], rel=0.1)
    assert plan["flops"] == pytest.approx(plan["compiled_flops"], rel=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("base", "most"), [("bf16", 17), ("nf4", 7.4)])
def test_lora_on_8b_takes_little_beside_its_frozen_weights(tmp_path, base, most):
    lora = {"model.lora": {"rank": 8, "base": base}, "parallelism": {}, "resources.devices_per_host": 1}
    rows = {"data.sequence_length": 2048, "training.batch_size": 2, "training.microbatch_size": 1}
    assert compiled(tmp_path, lora | rows)[1] <= most * GIB


def plan_of(job):
    command = [Path(sys.executable).with_name("meshwright"), "plan", job, "--compile", "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_plan_compile_names_the_kernel_and_the_stand_in_and_agrees_with_the_planner(tmp_path):
    job = tmp_path / "job.json"
    small = {
        "model": {"preset": "llama3.2-1b"},
        "resources.accelerator": "a100",
        "resources.devices_per_host": 1,
    }
    job.write_text(
        json.dumps(apply_overrides(LLAMA_8B, small | {"parallelism": {}, "training.batch_size": 1}))
    )
    plan = plan_of(job)

    assert (plan["attention_kernel"], plan["precision"], plan["compiled_fits"]) == (
        "cudnn-tiled",
        "bf16",
        True,
    )
    assert plan["peak_bytes"] == pytest.approx(plan["compiled_peak_bytes"], rel=0.1)
    assert re.search("needs Hopper.*a stand-in", " ".join(plan["notes"]))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        pytest.param("gb200", "fmhaSoftmax", marks=pytest.mark.exhaustive),
        pytest.param("b300", "fmhaSoftmax", marks=pytest.mark.exhaustive),
        pytest.param("rtx-pro-6000", "fmhaSoftmax", marks=pytest.mark.exhaustive),
        ("l4", "fmhaScaleBiasSoftmax"),
        pytest.param("l40s", "fmhaScaleBiasSoftmax", marks=pytest.mark.exhaustive),
    ],
)
def test_a_small_step_compiles_for_two_hosts_of_each_board(tmp_path, name, call):
    model = {"family": "llama", "layers": 1, "width": 128, "heads": 2, "mlp_width": 256, "vocab_size": 512}
    resources = {"accelerator": name, "hosts": 2, "devices_per_host": 4}
    text, _ = compiled(tmp_path, {"model": model, "data.sequence_length": 128, "resources": resources})

    assert f"stand_in_for__cudnn${call}Backward" in text
    assert collectives(text, "all-gather")


@one_of_every_mode("auto")
def test_in_fp8_every_projection_is_an_fp8_product_and_weights_travel_as_bytes(tmp_path, mode):
    """XLA falls back to bf16 without a word. Only the loss's three products and the router's may be wider."""
    experts = {"count": 4, "active": 2, "width": 256, "shared": 1}
    model = {"layers": 1, "width": 384, "heads": 3, "vocab_size": 1024, "experts": experts}
    overrides = {
        "model": model,
        "data.sequence_length": 256,
        "training.batch_size": 2,
        "resources.devices_per_host": 2,
    }
    overrides |= {
        "parallelism": {"mesh": {"fsdp": 2}, "mode": mode},
        "training.precision": "fp8",
        "training.remat": "none",
    }
    text, _ = compiled(tmp_path, overrides)

    assert text.count('"__cublas$lt$matmul$f8"') >= 3 * (4 + 3 + 3)
    assert not re.search(r" dot\(|triton_gemm", text)
    wide = count_text(re.sub(r"__cublas\$lt\$matmul\$f8|__cudnn\$fmha", "other", text)).flops
    # A device scores 512 tokens against 512 entries, and routes 256 tokens among 4 experts.
    assert wide == 3 * 2 * 512 * 384 * 512 + 4 * 2 * 256 * 384 * 4 < 0.3 * count_text(text).flops
    assert {("u8", 384 * 384), ("u8", 4 * 384 * 256)} <= collectives(text, "all-gather")
    assert not {("bf16", 384 * 384), ("bf16", 4 * 384 * 256)} & collectives(text, "all-gather")


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", [{"fsdp": 8}, {"fsdp": 4, "tensor": 2}], ids=str)
def test_distilling_qwen_7b_costs_what_the_planner_says(tmp_path, mesh):
    """The teacher's table has 128 more rows than the student's."""
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4}
    (teacher := tmp_path / "teacher").mkdir()
    (teacher / "config.json").write_text(
        json.dumps({"model_type": "qwen2", "dtype": "bfloat16"} | sizes | heads)
    )
    student = {"family": "qwen2", "layers": 28, "width": 1536, "heads": 12, "kv_heads": 2, "mlp_width": 8960}
    overrides = {
        "model": student | {"vocab_size": 151936, "tie_embeddings": True},
        "objective": {"kind": "distill", "teacher": str(teacher), "temperature": 2, "next_token_share": 0.1},
        "parallelism.mesh": mesh,
    }
    (job := tmp_path / "job.json").write_text(json.dumps(apply_overrides(LLAMA_8B, overrides)))
    plan = plan_of(job)

    assert plan["peak_bytes"] == pytest.approx(plan["compiled_peak_bytes"], rel=0.1)
    assert plan["flops"] == pytest.approx(plan["compiled_flops"], rel=0.02)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_post_training_of_8b_fits_and_the_planner_is_within_a_tenth(name):
    plan = planned(name)

    assert plan["compiled_fits"]
    assert plan["peak_bytes"] == pytest.approx(plan["compiled_peak_bytes"], rel=0.1)
    if name == "grpo":
        assert plan["sampling_bytes"] == pytest.approx(plan["compiled_sampling_bytes"], rel=0.1)
        assert plan["sampling_bytes"] > 2 * 32 * 8 * 128 * 2 * (8 * 1023 + 64 * 1024)
    else:
        assert plan["memory"]["frozen"] == pytest.approx(2 * 8.03e9 / 8, rel=0.01)


def test_pairs_compile_in_rows_of_an_awkward_length(tmp_path):
    model = {"family": "llama", "layers": 1, "width": 128, "heads": 2, "mlp_width": 256, "vocab_size": 512}
    on_one = {"parallelism.mesh.fsdp": 1, "resources.devices_per_host": 1, "data.sequence_length": 2047}

    text, _ = compiled(tmp_path, {"model": model, "objective.kind": "dpo", **on_one})

    assert "stand_in_for__cudnn$fmhaSoftmaxBackward" in text
