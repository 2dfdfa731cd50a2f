import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import meshwright as mw
from meshwright import ops
from meshwright.ops.loss import chunks
from meshwright.ops.loss.by_token import TokenLossKernel
from meshwright.ops.loss.divergence import DivergenceKernel
from meshwright.ops.verification import verify
from meshwright.planner.compiled.work import count_work
from tests.trainer.jobs import RARELY
from tests.trainer.ops.test_log_probabilities import target_of

TEMPERATURE, SHARE, AXES = 1.7, 0.3, ("vocab", "embed")


def arrays(rows, vocab, teacher_vocab, teacher_width=12):
    random, tokens = np.random.default_rng(0), (rows, 10)
    shapes = (*tokens, 8), (vocab, 8), (*tokens, teacher_width), (teacher_vocab, teacher_width)
    weights = (random.random(tokens) * (random.random(tokens) < 0.7)).astype("f4")
    return (
        *(0.7 * random.standard_normal(x, "f4") for x in shapes),
        random.integers(vocab, size=tokens),
        weights,
    )


def plain(is_reverse, x, table, teacher_x, teacher_table, targets, weights):
    shared, logits = min(len(table), len(teacher_table)), x @ table.T
    student = jax.nn.softmax(logits / TEMPERATURE)[..., :shared]
    teacher = jax.nn.softmax(teacher_x @ teacher_table[:shared].T / TEMPERATURE)
    if is_reverse:
        mass = student.sum(axis=2)
        among_shared = student / mass[..., None]
        divergences = (among_shared * jnp.log(among_shared / teacher)).sum(axis=2) - jnp.log(mass)
    else:
        divergences = (teacher * jnp.log(teacher / student)).sum(axis=2)
    divergence = TEMPERATURE**2 * (weights * divergences).sum()
    loss = -(weights[..., None] * jax.nn.one_hot(targets, len(table)) * jax.nn.log_softmax(logits)).sum()
    return 3 * ((1 - SHARE) * divergence + SHARE * loss), (divergence, loss)


def ours(context, is_reverse, splits=({}, {})):
    def loss(x, table, teacher_x, teacher_table, *others):
        table, teacher_table = (
            mw.Weight(each, axes=AXES, **split)
            for each, split in zip((table, teacher_table), splits, strict=True)
        )
        with context():
            sums = ops.distillation_loss(
                x, table, teacher_x, teacher_table, *others, is_reverse, TEMPERATURE, SHARE
            )
        return 3 * sums.total, (sums.divergence, sums.cross_entropy)

    return loss


def with_gradients(loss, gradients=(0, 1)):
    return jax.value_and_grad(loss, gradients, has_aux=True)


def assert_right(found, is_reverse, given, gradients=(0, 1)):
    expected = jax.jit(with_gradients(lambda *arrays: plain(is_reverse, *arrays), gradients))(*given)
    for actual, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


def rarely(*values):
    return pytest.param(*values, marks=RARELY)


@pytest.mark.parametrize(
    ("platform", "sizes", "traded", "teacher", "is_reverse", "gradients"),
    [
        ("cpu", {"data": 1}, (), (250,), True, (0,)),
        ("tpu", {"context": 2, "fsdp": 2, "tensor": 2}, (), (262,), False, (0, 1)),
        ("gpu", {"data": 2, "fsdp": 2, "tensor": 2}, ("fsdp",), (201,), True, (0, 1)),
        ("gpu", {"fsdp": 4}, ("fsdp",), (130, 6), False, (0, 1)),
        rarely("cpu", {"fsdp": 2, "tensor": 2}, (), (100,), True, (0, 1)),
        rarely("gpu", {"fsdp": 4}, ("fsdp",), (301,), True, (0,)),
    ],
)
def test_the_sums_and_gradients_are_right_on_any_mesh_for_any_teachers_table(
    platform, sizes, traded, teacher, is_reverse, gradients, monkeypatch
):
    monkeypatch.setattr(chunks, "chunk_logits", lambda _, entries, *rest: 16 * entries)
    given = arrays(8, 250, *teacher)
    run = jax.jit(with_gradients(ours(target_of(platform, sizes, traded).active, is_reverse), gradients))

    assert_right(run(*given), is_reverse, given, gradients)


@pytest.mark.parametrize(
    ("vocab", "teacher_vocab"), [(250, 202), (250, 263), rarely(251, 262), rarely(251, 202)]
)
def test_in_manual_mode_the_two_tables_may_be_split_at_different_rows(vocab, teacher_vocab):
    given, target = arrays(2, vocab, teacher_vocab), target_of("cpu", {"tensor": 2})
    axes = [("tensor",) if rows % 2 == 0 else () for rows in (vocab, teacher_vocab)]
    loss = ours(target.active, True, [{"split": (each, ())} for each in axes])
    whole, (own, teachers) = PartitionSpec(), (PartitionSpec(each or None) for each in axes)
    specs = (whole, own, whole, teachers, whole, whole)
    mapped = jax.shard_map(loss, mesh=target.layout.mesh, in_specs=specs, out_specs=whole, check_vma=False)

    assert_right(jax.jit(with_gradients(mapped))(*given), True, given)


def test_the_planner_splits_the_vocabulary_and_counts_the_compilers_flops():
    given = arrays(1, 2000, 2000)
    fast = mw.parallelize(
        with_gradients(ours(contextlib.nullcontext, False)),
        mesh=mw.make_mesh(data=4, tensor=2),
        hardware="benchmarks/random_programs/slow_chip.yaml",
    )

    assert_right(fast(*given), False, given)
    assert fast.plan(*given).layouts["argument 1"][0]
    # The student takes three products, and the teacher one.
    assert count_work(fast.lower(*given).compile()).flops == 2 * 10 * 2000 * (3 * 8 + 12) / 8


DIVERGENCE = DivergenceKernel(16, "bfloat16", teacher_width=24, shared=9, is_reverse=True, share=SHARE)


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(DIVERGENCE, marks=pytest.mark.slow),
        pytest.param(TokenLossKernel(16, "bfloat16", temperature=0.7), marks=pytest.mark.slow),
        *(rarely(TokenLossKernel(16, "bfloat16", temperature=x)) for x in (0.01, 100)),
        *(
            rarely(DivergenceKernel(16, "bfloat16", teacher_width=24, is_reverse=is_reverse, temperature=x))
            for x in (0.01, 100)
            for is_reverse in (False, True)
        ),
    ],
)
def test_the_start_up_check_passes_a_right_kernel(kernel):
    verdict = verify(kernel, target_of("gpu", {"data": 1}), jax.devices()[0])

    assert verdict.ok, verdict.detail


@pytest.mark.slow
def test_the_start_up_check_fails_the_wrong_divergence(monkeypatch):
    right, forward = DivergenceKernel._chunk_loss, dataclasses.replace(DIVERGENCE, is_reverse=False)
    monkeypatch.setattr(DivergenceKernel, "_chunk_loss", lambda _, *given: right(forward, *given))

    assert not verify(DIVERGENCE, target_of("gpu", {"data": 1}), jax.devices()[0]).ok
