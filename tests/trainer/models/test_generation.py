"""Batches of prompts against the whole model on each text alone. tests/peers has every family."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import meshwright as mw
from meshwright.data import Batch
from meshwright.inference.decoding import Generator, Sampling, bytes_of_row
from meshwright.inference.likelihood import Likelihoods
from meshwright.inference.placement import mesh_for, target_for
from meshwright.layers import Decoder
from meshwright.spec.model import load_family
from tests.trainer.hub.folders import model_with
from tests.trainer.jobs import RARELY

pytestmark = pytest.mark.xdist_group("generation")

SIZES = {
    "layers": 2,
    "width": 16,
    "heads": 4,
    "kv_heads": 2,
    "mlp_width": 24,
    "vocab_size": 50,
    "tie_embeddings": False,
}
KINDS = {
    "window": {"family": "qwen2", "sliding_window": 9},
    "learnt positions": {"family": "gpt2", "kv_heads": 4, "max_length": 40},
    "experts": {"family": "deepseek_v3", "kv_heads": 4, "layers": 1, "experts": {"count": 6}},
    "quantized": {"family": "qwen3", "width": 64, "mlp_width": 64, "lora": {"rank": 2, "base": "int8"}},
    "own mixer": {"family": "lfm2:Lfm2", "attention_layers": [1]},
    "long rope": {
        "family": "phi3",
        "long_rope": {"original_length": 24, "short_factors": [1, 2], "long_factors": [7, 30]},
    },
}
LENGTHS = (1, 35, 17, 2, 20, 18, 5)
PROMPTS = [np.random.default_rng(length).integers(50, size=length).tolist() for length in LENGTHS]
NEW, ROW = 12, 48


def mesh_of(**sizes):
    return mw.make_mesh(**sizes, devices=jax.devices()[: int(np.prod([*sizes.values()]))])


@functools.cache
def random_model(kind):
    """On the host, with weights that are large enough for each token to matter."""
    architecture, random = (
        load_family(model_with(**SIZES | KINDS[kind])).architecture(),
        np.random.default_rng(0),
    )
    shapes = jax.eval_shape(functools.partial(Decoder, architecture), np.uint32(0))

    def draw(path, x):
        name = jax.tree_util.keystr(path)
        if x.dtype == np.int8:
            return random.integers(-127, 128, x.shape, np.int8)
        mean, deviation = (0, 0.05) if "bias" in name else (1, 0.1) if "norm" in name else (0, 0.4)
        return random.normal(mean, deviation, x.shape).astype(x.dtype)

    return jax.tree.map_with_path(draw, shapes)


@jax.jit
def _log_probabilities(model, batch):
    return jax.nn.log_softmax(model.logits(model(batch)))[0]


def after(kind, text):
    """The log-probability of each token that may follow, as training computes it."""
    length = random_model(kind).architecture.most_positions or ROW
    tokens, positions = np.pad(text, (0, length - len(text)))[None], np.arange(length)[None]
    batch = Batch(tokens, None, (positions < len(text)).astype(np.int32), positions, None)
    return np.asarray(_log_probabilities(random_model(kind), batch))[len(text) - 1]


def likeliest(kind, prompt):
    text, most = [*prompt], random_model(kind).architecture.most_positions or ROW
    while len(text) < len(prompt) + NEW and len(text) <= most:
        text.append(int(after(kind, text).argmax()))
    return text[len(prompt) :]


def generator_on(kind, sizes, rows, sampling=Sampling(NEW), ends=(), precision="f32"):  # noqa: B008
    model = mw.reshard(random_model(kind), mesh := mesh_of(**sizes))
    return model, Generator(model, target_for(mesh, precision), sampling, rows, max(LENGTHS), ends)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("window", {"data": 2, "fsdp": 2, "tensor": 2}),
        ("learnt positions", {"fsdp": 1}),
        pytest.param("experts", {"expert": 2, "context": 2, "tensor": 2}, marks=pytest.mark.slow),
        pytest.param("own mixer", {"fsdp": 2}, marks=pytest.mark.slow),
        pytest.param("long rope", {"fsdp": 1}, marks=pytest.mark.slow),
        pytest.param("window", {"context": 2, "tensor": 4}, marks=RARELY),
    ],
    ids=str,
)
def test_uneven_prompts_get_the_tokens_that_each_would_alone_and_end_by_themselves(kind, sizes):
    whole = [likeliest(kind, prompt) for prompt in PROMPTS]
    end = whole[2][3]
    expected = [answer[: answer.index(end) + 1] if end in answer else answer for answer in whole]
    model, generator = generator_on(kind, sizes, 4, ends=[end])

    assert generator(model, PROMPTS) == expected
    assert generator(model, PROMPTS, is_finished=lambda answer: len(answer) == 5) == [x[:5] for x in expected]
    assert len(set(map(len, expected))) > 1
    assert len({token for answer in expected for token in answer}) > 8


def test_generators_that_end_on_other_tokens_share_no_cached_program():
    model, programs = mw.reshard(random_model("window"), mesh := mesh_of(fsdp=1)), {}
    whole = likeliest("window", PROMPTS[2])

    def cached(name, lower):
        if name not in programs:
            programs[name] = lower().compile()
        return programs[name]

    for end in (whole[0], next(token for token in whole if token != whole[0])):
        generator = Generator(model, target_for(mesh, "f32"), Sampling(NEW), 1, LENGTHS[2], [end], cached)
        assert generator(model, [PROMPTS[2]]) == [whole[: whole.index(end) + 1]]


def test_a_rows_draws_go_by_its_number_and_the_step_and_follow_the_models_distribution():
    sampling = Sampling(4, temperature=2.0, top_p=0.9, seed=3, top_k=12)
    model, alone = generator_on("window", {"fsdp": 1}, 1, sampling)
    split, together = generator_on("window", {"fsdp": 2, "tensor": 2}, 64, sampling)

    drawn = together(split, PROMPTS, step=5)

    assert alone(model, PROMPTS[::-1], step=5, numbers=range(7)[::-1]) == drawn[::-1]
    assert alone(model, PROMPTS, step=6) != drawn
    scores = after("window", PROMPTS[3]) / 2
    ranked = np.argsort(-scores)[:12]
    shares = np.exp(scores[ranked]) / np.exp(scores[ranked]).sum()
    kept = np.cumsum(shares) - shares < 0.9
    firsts = [answer[0] for answer in together(split, [PROMPTS[3]] * 1024, is_finished=bool)]
    assert set(firsts) == set(ranked[kept].tolist())
    np.testing.assert_allclose(
        np.bincount(firsts)[ranked[kept]] / 1024, shares[kept] / shares[kept].sum(), atol=0.04
    )


def test_in_bf16_the_cache_is_narrow_split_and_written_in_place_and_no_table_is_gathered():
    sizes = {"fsdp": 2, "tensor": 4}
    model, generator = generator_on("window", sizes, 4, Sampling(1000), precision="bf16")

    answers = generator(model, PROMPTS[:4], is_finished=lambda answer: len(answer) == 3)

    for prompt, answer in zip(PROMPTS, answers, strict=False):
        for place, token in enumerate(answer):
            scores = after("window", prompt + answer[:place])
            assert scores[token] > scores.max() - 0.2
    # Two layers' keys and values, for two of the rows, in one KV head of four values.
    on_a_device = 2 * 2 * 2 * (49 + 1000) * 4 * 2
    assert generator._compiled.memory_analysis().alias_size_in_bytes == on_a_device
    assert bytes_of_row(model, target_for(mesh_of(fsdp=1), "bf16"), 1049) == on_a_device
    program = generator._compiled.as_text()
    assert not re.search(r"\[(50,16|16,50)\]", program)
    makers = set(re.findall(r"= u16\[2,2,1,1049,4\]\S* ([\w-]+)\(", program))
    assert ("dynamic-update-slice" in makers, "copy" in makers) == (True, False)


def test_packed_continuations_have_the_likelihoods_that_each_has_alone():
    greedy = likeliest("window", PROMPTS[2])[:3]
    pairs = [(a, b[:9]) for a in PROMPTS for b in PROMPTS] + [(PROMPTS[2], greedy), ([4], [5]), ([4], [6])]
    model = mw.reshard(random_model("window"), mesh := mesh_of(data=2, fsdp=2, tensor=2))

    found = Likelihoods(model, target_for(mesh, "f32"), batch_size=1)(pairs * 2)

    scores = [[after("window", a + b[:place]) for place in range(len(b))] for a, b in pairs]
    expected = [sum(map(np.take, own, b)) for own, (_, b) in zip(scores, pairs, strict=True)]
    np.testing.assert_allclose([each.log_probability for each in found], expected * 2, atol=1e-3)
    are_greedy = [[x.argmax() for x in own] == b for own, (_, b) in zip(scores, pairs, strict=True)]
    assert [each.is_greedy for each in found] == are_greedy * 2
    assert any(are_greedy)


def test_heads_are_split_within_a_host_and_the_rest_splits_what_it_divides(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Device:
        process_index: int
        platform: str = "gpu"

    monkeypatch.setattr("meshwright.inference.placement.make_mesh", lambda devices, **sizes: sizes)
    devices = [Device(number // 2) for number in range(12)]

    assert mesh_for(load_family(model_with(**SIZES)), devices) == {"data": -1, "fsdp": 2, "tensor": 2}
