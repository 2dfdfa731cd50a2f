"""Families, LoRA, dropout, masks and optimizers do not depend on how a step is laid out."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import meshwright as mw
from meshwright.data import Batch, open_splits
from meshwright.events import Step
from meshwright.hub.tensors import tensors_of
from meshwright.objectives import load_task
from meshwright.ops.attention import declaration, splash, xla
from meshwright.training.planning.plan import plan_job
from tests.trainer.hub.folders import SIZE, chats, write_lines, write_tokenizer
from tests.trainer.jobs import (
    SCRATCH,
    assert_same_gradients,
    attempt,
    each_in_every_mode,
    program_for,
    tiny_job,
    trajectory,
)

KINDS = {
    "gpt2": {"model.family": "gpt2", "model.kv_heads": 4, "model.dropout": 0.2, "model.max_length": 90},
    "qwen2": {"model.family": "qwen2", "model.sliding_window": 9},
    "qwen3": {
        "model.family": "qwen3",
        "model.attention_bias": True,
        "model.lora": {"rank": 3, "train_also": ["embeddings", "output", "norms"]},
    },
}


@functools.cache
def chat_data():
    folder = SCRATCH / f"chats-{id(KINDS)}"
    data = {"train": write_lines(folder / "a.jsonl", chats(60)), "tokenizer": write_tokenizer(folder / "t")}
    return {f"data.{key}": value for key, value in data.items()}


def chat_job(overrides, **mesh):
    settings = {"data.sequence_length": 90, "model.vocab_size": SIZE, "training.steps": 6}
    return tiny_job(chat_data() | settings | overrides, **mesh)


@functools.cache
def on_one_device(kind):
    return trajectory(program_for(chat_job(KINDS[kind])))


@pytest.mark.slow
@each_in_every_mode("kind", KINDS)
def test_uneven_masks_give_one_devices_losses_and_gradients_on_a_mesh_with_microbatches(kind, mode):
    settings = KINDS[kind] | {"parallelism.mode": mode, "training.microbatch_size": 2}

    actual, expected = trajectory(program_for(chat_job(settings, fsdp=2, tensor=4))), on_one_device(kind)

    np.testing.assert_allclose(actual.losses, expected.losses, atol=1e-4)
    np.testing.assert_allclose(actual.gradient_norms, expected.gradient_norms, rtol=1e-4)
    # Softmax cancels a bias on unrotated keys, and LoRA's first factor has no gradient while its second is 0.
    live = [
        name
        for name in expected.gradients
        if not name.endswith(("_lora_a", "key_bias" * (kind == "gpt2") or "?"))
    ]
    assert_same_gradients(*({name: run.gradients[name] for name in live} for run in (actual, expected)))


@pytest.mark.parametrize("kind", KINDS)
def test_the_specs_counts_and_the_table_of_tensors_describe_the_real_model(kind):
    program = program_for(spec := chat_job(KINDS[kind]))
    arrays = {
        name.removeprefix("parameters."): program.states.abstract[name] for name in program.states.names
    }

    parts = [part for tensor in tensors_of(spec.model) for part in tensor.parts]
    described = {x.name: (len(x.layers), *x.shape) if x.layers else x.shape for x in parts}
    assert {name: x.shape for name, x in arrays.items() if "lora" not in name} == described
    assert sum(x.size for x in arrays.values()) == spec.model.parameter_count + spec.model.lora_count


def test_lora_has_optimizer_state_for_its_targets_alone():
    states = program_for(chat_job({"model.lora": {"rank": 2, "targets": ["q_proj"]}})).states

    assert sorted(name for name in states.abstract if name.startswith("optimizer.first")) == [
        f"optimizer.first_moment.layers.attention.query_lora_{factor}" for factor in "ab"
    ]


@pytest.mark.parametrize(
    "kernel",
    [
        xla.attend,
        pytest.param(
            functools.partial(splash.attend, splash.Blocks(256, 256), interpret=True), marks=pytest.mark.slow
        ),
    ],
)
def test_a_packed_batch_has_the_loss_of_its_documents_one_by_one(kernel, monkeypatch):
    chosen = dataclasses.replace(declaration.XLA, function=kernel)
    assert_packing_changes_nothing(lambda: monkeypatch.setattr(declaration, "XLA", chosen))


def loss_of(model, batch):
    return mw.cross_entropy(model(batch), model.output_table, batch.targets, batch.weights)


def assert_packing_changes_nothing(choose_kernel, packed_loss=None, tolerance=1e-5):
    spec = chat_job(KINDS["qwen2"] | {"data.sequence_length": 250})
    model = load_task(spec).init(jax.random.key(0))
    model = jax.tree.map(lambda x: 10 * x if x.ndim > 2 else x, model)  # So that attention matters.
    batch = Batch(*map(np.stack, zip(*open_splits(spec).train.read([3, 9]), strict=True)))
    documents = [
        Batch(*(np.pad(x[row][at], (0, 250 - at.sum())) for x in batch))
        for row, ids in enumerate(batch.segment_ids)
        for at in (ids == segment for segment in range(1, ids.max() + 1))
    ]
    assert len(documents) > 3
    alone = Batch(*map(np.stack, zip(*documents, strict=True)))
    expected = jax.jit(lambda m: loss_of(m, alone._replace(segment_ids=np.ones_like(alone.tokens))))(model)

    choose_kernel()
    actual = jax.jit(lambda m: (packed_loss or loss_of)(m, batch))(model)

    assert float(actual) == pytest.approx(float(expected), rel=tolerance)


@pytest.mark.slow
def test_the_evaluation_loss_has_no_dropout_and_does_not_depend_on_the_batch_size(tmp_path):
    def evaluated(size, dropout):
        settings = {"data.eval_fraction": 0.3, "training.steps": 1, "optimizer.learning_rate": 1e-12}
        settings |= {"training.batch_size": size, "checkpoint.directory": str(tmp_path / str(size))}
        step = next(
            x for x in attempt(chat_job(settings | {"model.dropout": dropout})) if isinstance(x, Step)
        )
        return step.eval_loss, step.metrics["eval_bits_per_byte"]

    assert evaluated(3, 0.5) == pytest.approx(evaluated(8, 0), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["adafactor", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("muon", "lion", "sgd"))]
)
def test_each_optimizer_is_planned_and_resumes_on_another_mesh_with_one_devices_losses(name, tmp_path):
    def job(folder, steps, **mesh):
        settings = {
            "optimizer.name": name,
            "checkpoint.directory": str(tmp_path / folder),
            "training.steps": steps,
        }
        return tiny_job(
            settings | {"model.width": 128, "model.mlp_width": 160, "optimizer.learning_rate": 1e-3}, **mesh
        )

    def losses(*specs):
        return [x.loss for spec in specs for x in attempt(spec) if isinstance(x, Step)]

    expected, sharded = losses(job("whole", 8)), job("run", 4, fsdp=4, tensor=2)

    assert losses(sharded, job("run", 8)) == pytest.approx(expected, abs=1e-4)
    assert np.mean(expected[-2:]) < expected[0]
    state = [x for key, x in program_for(sharded).states.abstract.items() if key.startswith("optimizer")]
    held = sum(4 * np.prod(x.sharding.shard_shape(x.shape)) for x in state)
    # The planner counts Adafactor's vectors as split, and those under 64 KiB stay whole.
    small = sum(4 * x.size for x in state if name == "adafactor" and x.sharding.is_fully_replicated)
    planned = plan_job(sharded, load_task(sharded)).plan.memory["optimizer"]
    assert 0.75 * held - small <= planned <= 1.25 * held
