"""Groups of answers against the whole model on each text alone."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import meshwright as mw
from meshwright.inference import shared_prompts
from meshwright.inference.draws import Sampling, draw_in_blocks
from meshwright.inference.groups import RepeatingGenerator, generation_bytes, group_generator
from meshwright.inference.placement import target_for
from meshwright.inference.shared_prompts import SharingGenerator
from meshwright.layers import group_cache
from meshwright.ops import cpu
from tests.trainer.jobs import RARELY
from tests.trainer.models.test_generation import LENGTHS, NEW, PROMPTS, ROW, after, mesh_of, random_model

pytestmark = pytest.mark.xdist_group("generation")

SIZE, STEP, ENDS = 4, 5, (3, 11, 12, 30, 41)
NUMBERS = [9, 2, 40, 7, 2**31, 0, 13]
SAMPLING = Sampling(NEW, temperature=1.5, seed=3)


@jax.jit
def _drawn(scores, number, position):
    key = functools.reduce(jax.random.fold_in, (STEP, number, position), jax.random.key(SAMPLING.seed))
    return draw_in_blocks(key, scores / SAMPLING.temperature)


@functools.cache
def replayed(kind):
    """Each token is drawn from a whole forward pass over the text before it."""

    def answer(prompt, number):
        text, most = [*prompt], random_model(kind).architecture.most_positions or ROW
        while len(text) < len(prompt) + NEW and len(text) <= most:
            text.append(int(_drawn(after(kind, text), np.uint32(number % 2**32), len(text))))
            if text[-1] in ENDS:
                break
        return text[len(prompt) :]

    return [
        [answer(x, SIZE * n + member) for member in range(SIZE)]
        for x, n in zip(PROMPTS, NUMBERS, strict=True)
    ]


@functools.cache
def generator_on(kind, prompts, eighths=(), precision="f32", **sizes):
    """Its blocks and chunks are so short that there are several, of which the last overlaps."""
    model = mw.reshard(random_model(kind), mesh := mesh_of(**sizes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group_cache, "answer_block", lambda *_: 5)
        patch.setattr(group_cache, "prompt_block", lambda *_: 7)
        patch.setattr(cpu, "_TABLE_BLOCK", 16)
        patch.setattr(shared_prompts, "chunk_and_slots", lambda *_: (8, 40))
        patch.setattr(shared_prompts, "LEAST_SAVED_FLOPS", 0)
        patch.setattr(shared_prompts, "_EIGHTHS", eighths)
        target = target_for(mesh, precision)
        return model, group_generator(model, target, SAMPLING, prompts, SIZE, max(LENGTHS), ENDS)


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "prompts", "eighths", "sizes"),
    [
        ("window", 7, (4, 1), {"fsdp": 1}),
        pytest.param("window", 7, (4,), {"data": 2, "fsdp": 2, "tensor": 2}, marks=SLOW),
        pytest.param("experts", 3, (), {"expert": 2, "context": 2, "tensor": 2}, marks=SLOW),
        pytest.param("window", 4, (4,), {"context": 2, "tensor": 4}, marks=RARELY),
        pytest.param("window", 4, (4,), {"data": 2}, marks=RARELY),
        pytest.param("learnt positions", 2, (4,), {"fsdp": 1}, marks=RARELY),
        pytest.param("quantized", 4, (4,), {"fsdp": 2, "tensor": 2}, marks=RARELY),
        pytest.param("own mixer", 2, (), {"fsdp": 2}, marks=RARELY),
        pytest.param("long rope", 2, (), {"fsdp": 1}, marks=RARELY),
    ],
    ids=str,
)
def test_each_answer_is_what_its_draws_make_of_whole_forward_passes(kind, prompts, eighths, sizes):
    model, generator = generator_on(kind, prompts, eighths, **sizes)

    assert generator(model, PROMPTS, STEP, NUMBERS) == replayed(kind)
    assert type(generator) is (RepeatingGenerator if kind in ("own mixer", "long rope") else SharingGenerator)
    lengths = {len(answer) for group in replayed(kind) for answer in group}
    assert NEW in lengths
    assert len(lengths) > 4


def test_answers_go_by_the_step_and_the_number_and_not_by_the_wave_or_the_other_prompts():
    model, generator = generator_on("window", 7, (4, 1), fsdp=1)
    expected = replayed("window")

    assert generator(model, PROMPTS[::-1] * 2, STEP, NUMBERS[::-1] * 2) == expected[::-1] * 2
    assert generator(model, PROMPTS[:1], STEP, NUMBERS[:1]) == expected[:1]
    assert generator(model, PROMPTS[:1], STEP + 1, NUMBERS[:1]) != expected[:1]
    assert generator(model, [], STEP, []) == []
    with pytest.raises(ValueError, match=r"has 36 tokens\. This generator takes 1 to 35"):
        generator(model, [[1] * 36], STEP, [0])


def test_each_token_is_drawn_in_the_fewest_rows_that_hold_the_answers_which_go_on(monkeypatch):
    (model, generator), used, notes = generator_on("window", 7, (4, 1), fsdp=1), [], []

    def counting(program, *arguments):
        _, (rows, _, reached) = results = program(*arguments)
        used.extend([len(rows.seats)] * (int(reached) - len(used)))
        return results

    programs = {count: functools.partial(counting, x) for count, x in generator._programs.items()}
    monkeypatch.setattr(generator, "_programs", programs)
    prompts, numbers, lengths = (
        PROMPTS,
        NUMBERS,
        np.array([len(x) for own in replayed("window") for x in own]),
    )

    generator(model, prompts, STEP, numbers, lambda: notes.append(len(used)))

    assert used == [min(x for x in (28, 14, 4) if x >= (lengths > drawn).sum()) for drawn in range(NEW)]
    assert {28, 14} <= set(used)
    assert len(set(notes)) > 2


@SLOW
def test_another_seed_gets_other_answers_from_the_same_programs():
    model, programs = mw.reshard(random_model("window"), mesh := mesh_of(fsdp=1)), {}

    def answers(seed, compile):
        sampling = dataclasses.replace(SAMPLING, seed=seed)
        generator = group_generator(model, target_for(mesh, "f32"), sampling, 2, SIZE, 35, ENDS, compile)
        return generator(model, PROMPTS, STEP, NUMBERS)

    other = answers(4, lambda name, lower: programs.setdefault(name, lower().compile()))

    assert answers(3, lambda name, _: programs[name]) == replayed("window") != other
    assert len(programs) == 3  # So small a job gets no programs with fewer rows.


@pytest.mark.slow
@pytest.mark.exhaustive
def test_in_bf16_a_device_holds_each_of_its_prompts_once_and_writes_its_answers_in_place():
    sizes = {"fsdp": 2, "tensor": 4}
    model = mw.reshard(random_model("window"), mesh := mesh_of(**sizes))
    generator = group_generator(model, target_for(mesh, "bf16"), Sampling(1000), 4, SIZE, 35, range(0, 50, 2))

    groups = generator(model, PROMPTS[1:5], STEP, range(4))

    for prompt, group in zip(PROMPTS[1:], groups, strict=False):
        assert group == [group[0]] * SIZE
        for place, token in enumerate(group[0][:NEW]):
            scores = after("window", prompt + group[0][:place])
            assert scores[token] > scores.max() - 0.2
    # Two layers' keys and values in one KV head of four values, for two of the prompts and their answers.
    of_slot, program = 2 * 2 * 4 * 2, generator._programs[2 * SIZE]
    assert generator._read.memory_analysis().alias_size_in_bytes == of_slot * 2 * 64
    assert program.memory_analysis().alias_size_in_bytes == of_slot * 2 * SIZE * 1000
    makers = set(re.findall(r"= u16\[2,(?:8,1,1000|2,1,64),4\]\S* ([\w-]+)\(", program.as_text()))
    assert ("dynamic-update-slice" in makers, "copy" in makers) == (True, False)


def test_the_estimate_needs_no_devices_and_is_larger_where_prompts_are_repeated():
    def estimate(kind):
        return generation_bytes(random_model(kind), {"data": 4, "tensor": 2}, 2**16, 64, 257, 64, np.float32)

    # Two layers' keys and values in one KV head of four values, for a quarter of the prompts.
    of_slot = 2 * 2 * 4 * 4 * 2**14
    assert of_slot * (256 + 64 * 64) < estimate("window") < of_slot * 64 * (257 + 64) < estimate("long rope")


def test_tokens_are_drawn_as_often_as_the_softmax_says():
    logits, count = np.full(700, -np.inf, np.float32), 20_000
    tokens = [0, 5, 255, 600, 601, 699]  # The second block has none, and the third is short.
    logits[tokens] = [0.0, 1.0, -1.0, 2.0, 0.5, -2.0]

    drawn = jax.jit(jax.vmap(draw_in_blocks, (0, None)))(jax.random.split(jax.random.key(0), count), logits)

    shares = np.exp(logits) / np.exp(logits).sum()
    errors = np.abs(np.bincount(drawn, minlength=700) / count - shares)
    assert (errors <= 4 * np.sqrt(shares * (1 - shares) / count)).all()
