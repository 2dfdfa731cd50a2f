import platform
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshwright.ops import cpu
from tests.trainer.jobs import program_for, tiny_job


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("outputs", [16, 96])
def test_a_product_has_the_gradients_of_the_plain_one(dtype, outputs):
    random = np.random.default_rng(0)
    shapes = [(3, 7, 4, 12), (4, 12, outputs), (3, 7, outputs)]
    x, weight, slope = (jnp.asarray(random.integers(-2, 3, shape), dtype) for shape in shapes)

    def both_passes(tensordot):
        product, pullback = jax.vjp(lambda x, weight: tensordot(x, weight, 2), x, weight)
        return product, *pullback(slope)

    for actual, expected in zip(both_passes(cpu.tensordot), both_passes(jnp.tensordot), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_product_in_f64_keeps_its_precision():
    with jax.enable_x64():
        near_one = jnp.full((1, 1), 1 + 2**-40, jnp.float64)
        product, pullback = jax.vjp(lambda x, weight: cpu.tensordot(x, weight, 1), near_one, near_one)
        assert [x.item() for x in (product, *pullback(near_one))] == [1 + 2**-39] * 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="XLA has other kernels for other processors")
def test_a_bf16_step_multiplies_its_weights_in_bf16():
    model = {"layers": 1, "width": 128, "heads": 2, "mlp_width": 256, "vocab_size": 512}
    job = tiny_job({"model": model, "data.sequence_length": 64, "training.precision": "bf16"})
    text = program_for(job).trace_step().lower().compile().as_text()
    # Attention's operands have four dimensions.
    matrices = dict(re.findall(r"(%[\w.-]+) = (\w+)\[\d+,\d+\]", text))
    types = [matrices[left] for left in re.findall(r" dot\((%[\w.-]+),", text) if left in matrices]
    assert types == ["bf16"] * 3 * 8  # Seven projections and the logits, each with two gradients.


def test_a_product_with_a_merged_update_has_the_gradients_of_the_separate_products():
    random = np.random.default_rng(0)
    shapes = [(2, 7, 3, 5), (3, 5, 4, 6), (3, 5, 2), (2, 4, 6), (2, 7, 4, 6)]
    *arrays, cotangent = (random.normal(size=shape).astype(np.float32) for shape in shapes)

    def separate(x, weight, first, second):
        return jnp.tensordot(x, weight, 2) + jnp.tensordot(jnp.tensordot(x, first, 2), second, 1)

    def with_gradients(function):
        result, pullback = jax.vjp(function, *arrays)
        return result, *pullback(cotangent)

    run = jax.jit(with_gradients, static_argnums=0)
    for actual, expected in zip(run(lambda *x: cpu.updated_tensordot(*x, 2)), run(separate), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
