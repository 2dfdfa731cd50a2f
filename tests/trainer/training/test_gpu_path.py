"""The step for GPUs, run on CPU devices. Only cuDNN's two calls are replaced."""

import json
import os
import queue
from pathlib import Path

import jax
import numpy as np
import pytest

from meshwright.events import Exited, Failed, FailureCode, Finished, Notice, Saved, Step
from meshwright.launch import Assignment, WorkerProcess
from meshwright.ops.attention import AttentionKernel, cudnn
from meshwright.ops.kernel import choose
from meshwright.ops.verification import KernelRefusedError, Verdict
from meshwright.spec import meshes
from meshwright.training import kernels
from meshwright.training.kernels import describe_kernels, kernel_uses, prove_kernels
from tests.trainer.jobs import (
    RARELY,
    assert_same_gradients,
    assert_same_trajectory,
    attempt,
    batches_for,
    losses_of,
    one_of_every_mode,
    program_for,
    tiny_job,
    trajectory,
)
from tests.trainer.ops.plain_cudnn import needs_packed_offsets, plain_cudnn

H100 = {"resources.accelerator": "h100"}
# Rows hold about ten documents, which is more than the first call takes.
BF16 = {
    "data.sequence_length": 320,
    "training.precision": "bf16",
    "training.steps": 4,
    "training.batch_size": 4,
}


@pytest.fixture(scope="module")
def on_cpu():
    return trajectory(program_for(tiny_job(BF16 | {"training.precision": "f32"})))


def assert_near(actual, expected):
    np.testing.assert_allclose(actual.losses, expected.losses, atol=3e-3)
    assert_same_gradients(actual.gradients, expected.gradients, tolerance=0.04)


@needs_packed_offsets
@pytest.mark.parametrize(
    ("mode", "remat", "chip", "mesh"),
    [
        ("auto", "full", "h100", {"fsdp": 2, "tensor": 2}),
        pytest.param("explicit", "none", "b200", {"data": 2, "fsdp": 2}, marks=RARELY),
        pytest.param("manual", "attention", "h100", {"fsdp": 2, "tensor": 4}, marks=pytest.mark.slow),
        pytest.param("auto", "projections", "a100", {"fsdp": 2}, marks=pytest.mark.slow),
    ],
)
def test_bf16_through_cudnn_follows_the_cpu(on_cpu, mode, remat, chip, mesh):
    overrides = BF16 | {"resources.accelerator": chip, "parallelism.mode": mode, "training.remat": remat}
    with plain_cudnn():
        assert_near(trajectory(program_for(tiny_job(overrides, **mesh))), on_cpu)


@pytest.mark.parametrize(
    ("mode", "mesh", "vocab_size"),
    [
        ("auto", {"data": 2, "fsdp": 4}, 257),
        pytest.param("explicit", {"fsdp": 8}, 257, marks=RARELY),
        pytest.param("manual", {"data": 2, "fsdp": 2, "tensor": 2}, 258, marks=pytest.mark.slow),
    ],
)
def test_the_loss_split_by_vocabulary_follows_one_device(one_device, mode, mesh, vocab_size):
    model = {"model.vocab_size": vocab_size}
    program = program_for(tiny_job(model | H100 | {"parallelism.mode": mode}, **mesh))

    assert program.target(program.layout).vocabulary_axes == ("fsdp",)
    expected = one_device if vocab_size == 257 else trajectory(program_for(tiny_job(model)))
    assert_same_trajectory(trajectory(program), expected)


@needs_packed_offsets
@one_of_every_mode("explicit")
@pytest.mark.slow
def test_summing_gradients_in_f32_follows_the_cpu(monkeypatch, on_cpu, mode):
    """That they travel as f32 is read from a program that the GPU compiler made."""
    monkeypatch.setattr(meshes, "_MOST_BF16_TERMS", 2)
    program = program_for(tiny_job(BF16 | H100 | {"parallelism.mode": mode}, data=2, fsdp=2, tensor=2))

    assert program.target(program.layout).sums_in_f32
    with plain_cudnn():
        assert_near(trajectory(program), on_cpu)


@pytest.mark.parametrize(
    ("mode", "lora"),
    [
        pytest.param("auto", None, marks=RARELY),
        ("explicit", {"rank": 2}),
        pytest.param("manual", None, marks=RARELY),
    ],
)
@pytest.mark.slow
def test_a_scan_with_several_blocks_follows_the_cpu(mode, lora):
    model = {"model.family": "gemma3", "model.global_layers": [1, 3], "model.layers": 4, "model.lora": lora}
    model |= {"model.sliding_window": 9, "model.dropout": 0.1, "training.steps": 3}

    actual = trajectory(program_for(tiny_job(model | H100 | {"parallelism.mode": mode}, fsdp=2, tensor=2)))

    expected = trajectory(program_for(tiny_job(model)))
    np.testing.assert_allclose(actual.losses, expected.losses, atol=1e-4)
    np.testing.assert_allclose(actual.gradient_norms, expected.gradient_norms, rtol=1e-4)


def test_mfu_counts_only_the_keys_that_tokens_see_and_the_logits_of_trained_tokens(tmp_path):
    spec = tiny_job(H100 | {"training.steps": 1, "model.family": "mistral", "model.sliding_window": 9})
    (row,) = (
        event
        for event in attempt(spec.replace("checkpoint", directory=str(tmp_path)))
        if isinstance(event, Step)
    )

    batch = jax.device_get(next(iter(batches_for(program_for(spec)))))
    pairs = sum(min(position + 1, 9) for position in batch.positions[batch.segment_ids > 0])
    flops = 6 * 8 * 23 * (2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48)) + 12 * 2 * 32 * pairs
    flops += 6 * 257 * 32 * np.count_nonzero(batch.weights)
    assert row.mfu == pytest.approx(flops / row.step_seconds / 989e12)


@needs_packed_offsets
@pytest.mark.parametrize(
    "wording",
    [
        "INTERNAL: cuDNN reports no supported engine for the graph (create_execution_plans): none",
        pytest.param(
            "INTERNAL: No plan.\nin cuda_dnn.cc(1): 'graph_.check_support(handle)'", marks=pytest.mark.slow
        ),
    ],
)
def test_sizes_that_cudnn_refuses_go_to_the_next_kernel(monkeypatch, tmp_path, wording):
    def refuse(*_, **__):
        raise jax.errors.JaxRuntimeError(wording)

    monkeypatch.setenv("MESHWRIGHT_HOME", str(tmp_path))
    monkeypatch.setattr(cudnn._private(), "dot_product_attention", refuse)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    program = program_for(tiny_job(BF16 | H100))
    prove_kernels(program, uses := kernel_uses(program))

    assert describe_kernels(program, uses) == (
        "Attention: xla-tiled. Precision: bf16. Attention runs on xla-tiled, which is slower, because the "
        "installed cuDNN refuses these sizes."
    )
    program.trace_step()


def test_a_proof_is_remembered_for_the_same_sizes_chip_and_software(monkeypatch, tmp_path):
    def proofs(overrides=None):
        program, checked = program_for(tiny_job(H100 | (overrides or {}))), []
        monkeypatch.setattr(kernels, "verify", lambda sizes, *_: checked.append(sizes) or passed)
        prove_kernels(program, kernel_uses(program))
        return len(checked)

    passed = Verdict("", True, "")
    monkeypatch.setenv("MESHWRIGHT_HOME", str(tmp_path))
    assert [proofs(), proofs(), proofs({"model.kv_heads": 4})] == [2, 0, 1]
    monkeypatch.setattr(jax, "__version__", "another")
    assert proofs() == 2
    monkeypatch.setattr(kernels.socket, "gethostname", lambda: "another")
    assert proofs() == 2


@needs_packed_offsets
def test_after_a_refusal_every_use_is_proved_on_the_kernel_that_it_then_gets(monkeypatch, tmp_path):
    def verify(sizes, target, _):
        if (name := choose(target, sizes)[0].name) == "cudnn-packed" and sizes.window:
            raise KernelRefusedError((name, sizes.width))
        proved.add((name, sizes.window))
        return Verdict("", True, "")

    monkeypatch.setenv("MESHWRIGHT_HOME", str(tmp_path))
    monkeypatch.setattr(kernels, "verify", verify)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    proved, uses = set(), [AttentionKernel(64, 4, 2, 8, "bfloat16", window) for window in (None, 9)]
    prove_kernels(program_for(tiny_job(H100)), uses)

    assert {("cudnn-tiled", None), ("cudnn-tiled", 9)} <= proved


def work(spec, home, **cudnn):
    """The events of a real worker."""
    paths = [Path(__file__).with_name("as_gpu"), Path(__file__).parents[3], os.environ.get("PYTHONPATH", "")]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PLAIN_CUDNN": json.dumps(cudnn)}
    inbox = queue.Queue()
    WorkerProcess(
        Assignment("train", spec.document()),
        inbox.put,
        os.environ | variables | {"MESHWRIGHT_HOME": str(home)},
    )
    events = [inbox.get(timeout=600)]
    while not isinstance(events[-1], Exited):
        events.append(inbox.get(timeout=600))
    return events


@needs_packed_offsets
@pytest.mark.processes
def test_a_wrong_kernel_stops_the_job_before_its_first_step(tmp_path):
    spec = tiny_job(BF16 | H100 | {"checkpoint.directory": str(tmp_path / "run")})
    events = work(spec, tmp_path, fault="merges documents")

    (failure,) = (event for event in events if isinstance(event, Failed))
    assert failure.code == FailureCode.WRONG_KERNEL
    assert "attention cudnn-packed, 4/2 heads of 8, bfloat16 differs from its reference" in failure.message
    assert not any(isinstance(event, Step | Saved) for event in events)
    assert not list((tmp_path / "cache").glob("kernels/*"))


@needs_packed_offsets
@pytest.mark.processes
@pytest.mark.slow
def test_a_job_proves_its_kernels_names_them_and_trains(tmp_path, on_cpu):
    events = work(tiny_job(BF16 | H100 | {"checkpoint.directory": str(tmp_path / "run")}, fsdp=2), tmp_path)

    first = next(event for event in events if isinstance(event, Notice | Step))
    assert first == Notice("Attention: cudnn-packed. Precision: bf16.")
    assert Finished(4, stopped=False) in events
    np.testing.assert_allclose(list(losses_of(events).values()), on_cpu.losses, atol=3e-3)
    assert len(list((tmp_path / "cache").glob("kernels/*"))) == 2
