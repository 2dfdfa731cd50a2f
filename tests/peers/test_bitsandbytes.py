"""`model.lora.base: nf4` against the library that defined it."""

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from bitsandbytes import functional

from meshwright.ops.quantized import dequantize, quantize

pytestmark = pytest.mark.peers


def both_ways(dtype):
    matrix = np.random.default_rng(0).standard_t(4, (96, 192)).astype(dtype).astype(np.float32)
    codes, state = functional.quantize_4bit(torch.tensor(matrix), blocksize=64, quant_type="nf4")
    ours = jax.jit(lambda x: dequantize(*quantize(x, "uint8", 0, 64), 0))(matrix.T).T
    return matrix, np.asarray(ours), functional.dequantize_4bit(codes, state).numpy()


def test_a_matrix_in_bf16_decodes_to_their_values():
    _, ours, expected = both_ways(ml_dtypes.bfloat16)

    np.testing.assert_allclose(ours, expected, rtol=1e-6)


def test_a_matrix_in_f32_decodes_to_their_values_within_the_rounding_of_our_scales():
    matrix, ours, expected = both_ways(np.float32)
    scales = np.abs(matrix).reshape(96, 3, 64).max(axis=2).repeat(64, axis=1)

    # A rounded scale moves a value near the middle of two levels to the other, which is about as near.
    assert np.isclose(ours, expected, rtol=2**-8, atol=0).mean() > 0.99
    assert (np.abs(np.abs(ours - matrix) - np.abs(expected - matrix)) <= 2**-8 * scales).all()
