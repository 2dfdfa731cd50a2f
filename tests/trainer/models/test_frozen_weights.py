"""LoRA's frozen weights in 16, 8 and 4 bits. tests/peers holds `nf4` against bitsandbytes."""

import functools
import os

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.pretrained_weights.model import write_model
from meshwright.data.tokenizing import Share
from meshwright.inference.export import export
from meshwright.objectives import load_task
from meshwright.ops.quantized import NF4, dequantize, quantize
from meshwright.spec import InputError, parse_job, resolve, resolve_resources
from meshwright.training.planning.plan import plan_job
from meshwright.worker.prepare import open_inputs
from tests.trainer.hub.folders import model_with
from tests.trainer.jobs import (
    RARELY,
    SCRATCH,
    assert_same_gradients,
    attempt,
    losses_of,
    program_for,
    tiny_document,
    trajectory,
)
from tests.trainer.models.test_export import logits_of, one_device, opened

pytestmark = pytest.mark.xdist_group("frozen")

# The mesh divides neither the blocks of `down` (3) and `up` (1), nor the pairs of `output` (6).
SIZES = {"layers": 2, "width": 12, "heads": 4, "kv_heads": 2, "head_width": 4, "mlp_width": 192}
EXPERTS = {"family": "mixtral", "experts": {"count": 2, "active": 1, "width": 192}}
UP = "model.layers.1.mlp.up_proj.weight"


def folder_in(dtype, has_experts=False):
    folder = SCRATCH / f"frozen-{np.dtype(dtype).name}-{has_experts}-{os.getpid()}"
    if not folder.exists():
        write_model(folder, model_with(**SIZES, **EXPERTS if has_experts else {}), 1)
        file = folder / "model.safetensors"
        save_file({name: values.astype(dtype) for name, values in load_file(file).items()}, file)
    return folder


def job(folder, base, overrides=None, **mesh):
    model = {"pretrained": folder and str(folder), "lora": {"rank": 2, "base": base}}
    settings = {"model": model, "data.tokenizer": "bytes", "training.steps": 3, "parallelism.mesh": mesh}
    settings |= {"data.sequence_length": 24, "checkpoint.directory": str(SCRATCH / "frozen-unused")}
    spec = resolve_resources(parse_job(tiny_document(settings | (overrides or {}))))
    return resolve(open_inputs(spec, Share())[0])


def tensors_in(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def rounded(matrix, levels, block):
    """`[outputs, inputs]`, with each value moved to the nearest level times its block's largest."""
    blocks = matrix.astype(np.float32).reshape(len(matrix), -1, block)
    scales = np.abs(blocks).max(axis=2, keepdims=True)
    nearest = np.abs((blocks / scales)[..., None] - levels).argmin(axis=3)
    return (levels[nearest] * scales).reshape(matrix.shape)


@pytest.mark.parametrize(("dtype", "levels"), [("uint8", NF4), ("int8", np.arange(-127, 128) / 127)])
def test_each_value_goes_to_the_nearest_level_and_a_block_of_zeros_stays_zero(dtype, levels):
    matrix = np.random.default_rng(0).normal(size=(6, 128)).astype(ml_dtypes.bfloat16)
    expected = rounded(matrix, levels, 64)
    matrix[0, :64] = expected[0, :64] = 0

    found = jax.jit(lambda x: dequantize(*quantize(x, dtype, 0, 64), 0))(matrix.T).T

    # A value that lies halfway between two levels may go to either.
    errors = [np.abs(x - matrix.astype(np.float32)) for x in (found, expected)]
    np.testing.assert_allclose(*errors, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "base", "matrix", "table"),
    [
        (ml_dtypes.bfloat16, "auto", "bfloat16", "bfloat16"),
        (np.float16, "auto", "float16", "float16"),
        (np.float32, "auto", "float32", "float32"),
        (np.float32, "bf16", "bfloat16", "bfloat16"),
    ],
)
def test_frozen_weights_keep_their_files_type_unless_another_is_asked_for(dtype, base, matrix, table):
    arrays = program_for(job(folder_in(dtype), base)).states.abstract
    names = ("layers.mlp.up", "embedding", "final_norm", "layers.mlp.up_lora_a")

    assert [arrays[f"parameters.{x}"].dtype.name for x in names] == [matrix, table, "float32", "float32"]


def test_outside_a_job_narrow_weights_do_not_round_the_activations():
    model = opened(folder_in(ml_dtypes.bfloat16)).on(one_device())
    narrow = jax.tree.map(lambda x: x.astype(ml_dtypes.bfloat16) if x.ndim > 2 else x, model)

    np.testing.assert_allclose(logits_of(narrow, [1, 2, 3]), logits_of(model, [1, 2, 3]), atol=1e-5)


@functools.cache
def in_f32(base, has_experts):
    """A run on the export of the frozen weights, which holds them in f32."""
    source, scratch = (
        folder_in(ml_dtypes.bfloat16, has_experts),
        SCRATCH / f"frozen-run-{base}-{has_experts}-{os.getpid()}",
    )
    untrained = {"checkpoint.directory": str(scratch / "run"), "training.steps": 1}
    attempt(job(source, base, untrained | {"optimizer.learning_rate": 1e-30}))
    export(opened(scratch / "run"), scratch / "out")
    return scratch, trajectory(program_for(job(scratch / "out", "f32")))


@pytest.mark.parametrize(
    ("base", "has_experts", "mode"),
    [
        ("nf4", False, "manual"),
        pytest.param("nf4", False, "auto", marks=RARELY),
        pytest.param("nf4", False, "explicit", marks=RARELY),
        pytest.param("int8", True, "explicit", marks=RARELY),
        pytest.param("nf4", True, "manual", marks=RARELY),
        pytest.param("bf16", False, "auto", marks=RARELY),
    ],
)
def test_narrow_weights_on_a_mesh_train_as_their_values_in_f32_do_on_one_device(base, has_experts, mode):
    mesh = {"expert": 2, "fsdp": 2, "tensor": 2} if has_experts else {"fsdp": 4, "tensor": 2}
    spec = job(folder_in(ml_dtypes.bfloat16, has_experts), base, {"parallelism.mode": mode}, **mesh)

    actual, expected = trajectory(program_for(spec)), in_f32(base, has_experts)[1]

    np.testing.assert_allclose(actual.losses, expected.losses, atol=1e-5)
    seconds = [name for name in expected.gradients if name.endswith("lora_b")]
    assert_same_gradients(*({name: x.gradients[name] for name in seconds} for x in (actual, expected)))


def test_an_export_holds_the_quantized_values_that_were_trained_on():
    source, exported = tensors_in(folder_in(ml_dtypes.bfloat16)), tensors_in(in_f32("nf4", False)[0] / "out")

    for name, block in ((UP, 12), (UP.replace("up", "down"), 64)):
        np.testing.assert_allclose(exported[name], rounded(source[name], NF4, block), atol=1e-7)


@pytest.mark.slow
def test_a_checkpoint_in_f32_is_quantized_as_a_file_is_and_codes_cannot_change_their_type(tmp_path):
    def starting(path, base):
        source = {"path": str(path), "weights_only": True}
        settings = {"checkpoint.start_from": source, "checkpoint.directory": str(tmp_path / base)}
        return job(None, base, settings, fsdp=2)

    whole = {"checkpoint.directory": str(tmp_path / "whole"), "model.lora": None, "training.steps": 1}
    attempt(job(folder_in(ml_dtypes.bfloat16), "auto", whole | {"optimizer.learning_rate": 1e-30}))

    losses = losses_of(attempt(starting(tmp_path / "whole", "nf4")))

    np.testing.assert_allclose([*losses.values()], in_f32("nf4", False)[1].losses, atol=1e-5)
    with pytest.raises(InputError, match=r"model\.lora\.base: the job was trained with nf4"):
        attempt(starting(tmp_path / "nf4", "int8"))


def test_a_resumed_job_keeps_the_type_of_its_checkpoint():
    directory = {"checkpoint.directory": str(in_f32("nf4", False)[0] / "run")}

    assert job(folder_in(ml_dtypes.bfloat16), "auto", directory).model.lora.base == "nf4"
    with pytest.raises(InputError, match=r"model\.lora\.base: the job was trained with nf4"):
        attempt(job(folder_in(ml_dtypes.bfloat16), "bf16", directory))


def test_nf4_refuses_an_odd_number_of_outputs():
    with pytest.raises(InputError, match=r"model\.lora\.base: .*layers\.mlp\.gate has 47\. Use int8"):
        parse_job(tiny_document({"model.mlp_width": 47, "model.lora": {"base": "nf4"}}))


@pytest.mark.parametrize(("base", "bits"), [("bf16", 16), ("nf4", 4.25)])
def test_a_plan_counts_the_bytes_that_are_stored(base, bits):
    sizes = {"layers": 2, "width": 128, "heads": 2, "mlp_width": 256, "vocab_size": 256}
    lora = {"rank": 1, "targets": ["query"], "base": base, "train_also": ["output"]}
    spec = resolve_resources(parse_job(tiny_document({"model": sizes | {"lora": lora}})))

    memory = plan_job(spec, load_task(spec)).plan.memory

    matrices, table, updates, norms = 2 * 128 * (4 * 128 + 3 * 256), 256 * 128, 2 * 2 * 128, 5 * 128
    assert memory["parameters"] == matrices * bits / 8 + 2 * table + 4 * (table + updates + norms)
    assert memory["optimizer"] == pytest.approx(2 * 4 * (table + updates), abs=16)
