"""Answers that share a prompt get what they would get in rows of their own."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshwright import ops
from meshwright.data import Batch
from meshwright.layers import Decoder
from meshwright.objectives.forward import Forward
from meshwright.ops import branches as branches_module
from meshwright.ops.attention import cpu_tiles, declaration, packed, splash, tiled, xla
from meshwright.planner.compiled.work import count_work
from tests.trainer.jobs import RARELY, tiny_job
from tests.trainer.ops.attention_by_hand import by_hand
from tests.trainer.ops.plain_cudnn import needs_packed_offsets, plain_cudnn

# Each group is its prompt's length, and then its answers'. There are prompts and answers of one token.
ROWS = [[(9, 4, 7, 1), (1, 3, 2), (6, 5), (4, 1, 1, 2)], [(30, 12, 3, 9)], []]
LENGTH, BRANCHING = 56, ops.Branching(3, 41)


def shared_rows():
    """The batch, and for each answer its row and the places of its prompt's tokens and its own."""
    random, rows, answers = np.random.default_rng(0), [], []
    for number, groups in enumerate(ROWS):
        row, at = Batch.padding(LENGTH), 0
        for segment, (prompt, *lengths) in enumerate(groups, 1):
            shared = [*range(at, at := at + prompt - 1)]
            row.positions[shared], row.segment_ids[shared] = range(len(shared)), segment
            for length in lengths:
                own = [*range(at, at := at + length)]
                row.positions[own] = len(shared) + np.arange(length)
                row.segment_ids[own], row.weights[own] = segment, random.normal(size=length)
                answers.append((number, shared + own))
        row.tokens[:at], row.targets[:at] = random.integers(257, size=(2, at))
        rows.append(row)
    return Batch(*map(np.stack, zip(*rows, strict=True))), answers


def in_tiles(tiles):
    return functools.partial(tiled.attend, tiles._replace(longest_side=64))


@pytest.mark.parametrize(
    ("kernel", "window"),
    [
        (xla.attend, 6),
        (None, None),
        (None, 6),
        pytest.param(cpu_tiles.attend, None, marks=pytest.mark.slow),
        pytest.param(packed.attend, None, marks=[needs_packed_offsets, pytest.mark.slow]),
        pytest.param(in_tiles(tiled.BY_CUDNN), 6, marks=[needs_packed_offsets, pytest.mark.slow]),
        pytest.param(in_tiles(tiled.BY_XLA), None, marks=pytest.mark.slow),
        pytest.param(
            functools.partial(splash.attend, splash.Blocks(128, 128), interpret=True),
            6,
            marks=pytest.mark.slow,
        ),
    ],
    ids=[
        "xla",
        "gaps",
        "gaps and a window",
        "cpu tiles",
        "cudnn packed",
        "cudnn tiles",
        "xla tiles",
        "splash",
    ],
)
def test_every_kernel_shows_an_answer_its_prompt_and_no_other_answer(kernel, window, request, monkeypatch):
    if kernel is None:  # With tiles this small, some lie wholly between a prompt and a later answer.
        monkeypatch.setattr(branches_module, "_SHORT_ROW", 0)
        monkeypatch.setattr(tiled, "_ALIGNMENT", 1)
        monkeypatch.setattr(cpu_tiles, "TILES", cpu_tiles.TILES._replace(longest_side=3))
    monkeypatch.setattr(declaration, "XLA", dataclasses.replace(declaration.XLA, function=kernel))
    (batch, answers), random = shared_rows(), np.random.default_rng(1)
    dtype, tolerance = (jnp.bfloat16, 0.04) if "cudnn" in request.node.name else (jnp.float32, 1e-5)
    arrays = [random.normal(size=(len(ROWS), LENGTH, heads, 8)).astype(dtype) for heads in (4, 2, 2, 4)]

    @jax.jit
    def run(query, key, value, cotangent):
        branches = ops.branches_of(batch.segment_ids, batch.positions, BRANCHING)
        is_real = (batch.segment_ids > 0)[:, :, None, None]
        result, pullback = jax.vjp(
            lambda *x: is_real * ops.attend_in_branches(*x, branches, window), query, key, value
        )
        return result, *pullback(cotangent)

    expected, is_done = (
        [np.zeros(x.shape) for x in (arrays[0], *arrays[:3])],
        np.zeros(batch.tokens.shape, bool),
    )
    for row, places in answers:
        *own, cotangent = (x[row, places].astype(float)[None] for x in arrays)
        cotangent[0, is_done[row, places]], is_done[row, places] = 0, True  # A prompt's counts once.
        result, *gradients = by_hand(*own, cotangent, np.ones((1, len(places))), window)
        expected[0][row, places] = result[0]
        for total, gradient in zip(expected[1:], gradients, strict=True):
            total[row, places] += gradient[0]
    with plain_cudnn():
        for actual, wanted in zip(run(*arrays), expected, strict=True):
            np.testing.assert_allclose(np.float32(actual), wanted, rtol=tolerance, atol=2 * tolerance)


MODELS = {
    "latent attention and experts": {
        "family": "deepseek_v3",
        "kv_heads": 4,
        "experts": {"count": 4, "active": 2, "width": 16},
    },
    "a mixer that knows nothing of it": {"family": "lfm2:Lfm2", "attention_layers": [1]},
    "learnt positions": {"family": "gpt2", "kv_heads": 4, "max_length": 41},
    "windows": {"family": "gemma3", "sliding_window": 5},
}


def model_of(settings):
    architecture = (
        tiny_job({f"model.{key}": x for key, x in settings.items()}).with_family().model.architecture()
    )
    model = jax.jit(lambda: Decoder(architecture, jnp.uint32(0)))()
    return jax.tree.map(lambda x: 8 * np.asarray(x) if x.ndim > 2 else x, model)  # So that mixing matters.


def apart(batch, answers):
    rows = (
        Batch(*(np.pad(x[row, at], (0, BRANCHING.length - len(at))) for x in batch)) for row, at in answers
    )
    return Batch(*map(np.stack, zip(*rows, strict=True)))


def loss_of(model, batch, branching):
    return jnp.sum(batch.weights * Forward.run(model, batch, None, branching).log_probabilities())


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow if "mixer" in x else RARELY) for x in MODELS]
)
def test_a_model_gives_the_loss_and_gradients_of_answers_in_rows_of_their_own(name):
    model, (batch, answers) = model_of(MODELS[name]), shared_rows()
    run = jax.jit(jax.value_and_grad(loss_of), static_argnums=2)

    actual, expected = run(model, batch, BRANCHING), run(model, apart(batch, answers), None)

    for own, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(own, wanted, atol=2e-4 * np.abs(wanted).max() + 1e-5)


def test_a_shared_prompt_goes_through_the_projections_and_the_mlp_once():
    spec = tiny_job({"model.width": 1024, "model.mlp_width": 4096, "model.layers": 1})
    model, (batch, _) = (
        jax.eval_shape(lambda: Decoder(spec.model.architecture(), jnp.uint32(0))),
        shared_rows(),
    )
    hidden = jax.jit(lambda model, batch: Forward.run(model, batch, None, BRANCHING).hidden)

    flops = count_work(hidden.lower(model, batch).compile()).flops

    matrices = 3 * 1024 * 4096 + 2 * 1024 * 1024 + 2 * 1024 * 512
    assert 1 <= flops / (2 * matrices * batch.tokens.size) < 1.02
