"""cuDNN's two attention calls in plain JAX, for CPUs. All of JAX's own code around the calls still runs.

They take what cuDNN takes: each sequence's length, and its offset in elements from the start of the whole
array. Whatever cuDNN would leave unwritten is NaN here.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as private
from jax.interpreters import mlir

from meshwright.ops.attention import cudnn

needs_packed_offsets = pytest.mark.skipif(
    jax.__version_info__ < cudnn.OLDEST_JAX, reason="this JAX's packed offsets are wrong, and never used"
)

FAULTS = {
    "merges documents": lambda call: call | {"by_document": False},
    "ignores a long window": lambda call: (
        call | {"sliding_window_length": None} if (call["sliding_window_length"] or 0) > 64 else call
    ),
    "sees one token too many": lambda call: (
        call | {"sliding_window_length": (call["sliding_window_length"] or 99) + 1}
    ),
    "forgets the scale": lambda call: call | {"scale": 1.0},
    "has a wrong gradient": lambda call: call | {"key_factor": 0.8},
}


@contextlib.contextmanager
def plain_cudnn(compute_capability=9.0, fault=None):
    change = FAULTS[fault] if fault else dict
    for primitive, function in (
        (private._dot_product_attention_fwd_p, _forward),
        (private._dot_product_attention_bwd_p, _backward),
    ):
        call = functools.partial(
            lambda function, *arrays, **call: function(*arrays, **change(call)), function
        )
        mlir.register_lowering(primitive, mlir.lower_fun(call), platform="cpu")
    with cudnn.described_gpu(compute_capability):
        yield


def _places(array, lengths, offsets):
    """For each token, its sequence or -1, and its position there."""
    rows, length, heads, width = array.shape
    tokens = jnp.arange(rows * length).reshape(rows, length)
    if offsets.ndim == 1:
        return tokens // length, tokens % length
    lengths = lengths.reshape(-1)
    starts = offsets.reshape(-1)[: len(lengths)] / (heads * width)
    is_inside = (tokens[..., None] >= starts) & (tokens[..., None] < starts + lengths)
    sequence = jnp.where(is_inside.sum(-1) == 1, is_inside.argmax(-1), -1)
    return sequence, tokens - starts[sequence].astype(int)


def _scores(
    query, key, bias, lengths, offsets, *, scale, mask_type, sliding_window_length, by_document=True, **call
):
    assert call["layout"] == private.AttentionLayout.BTNH.value
    assert private.has_padding(mask_type) == (offsets[0].ndim == 2)
    own, seen = (_places(*each) for each in zip((query, key), lengths, offsets, strict=True))
    distance = own[1][:, :, None] - seen[1][:, None]
    visible = (own[0][:, :, None] == seen[0][:, None]) & (own[0][:, :, None] >= 0)
    if not by_document:
        visible, distance = True, jnp.arange(query.shape[1])[None, :, None] - jnp.arange(key.shape[1])
    if "CAUSAL" in mask_type.name:
        visible &= distance >= 0
    if sliding_window_length:
        visible &= distance < sliding_window_length
    scores = scale * jnp.einsum("bqhw,bkhw->bhqk", query.astype("f4"), _for_each_head(key, query))
    scores += bias.astype("f4") if call["variadic_args"][0] else 0
    return jnp.where(visible[:, None], scores, -jnp.inf), own, seen


def _for_each_head(array, query):
    return jnp.repeat(array.astype("f4"), query.shape[2] // array.shape[2], axis=2)


def _written(result, places, like):
    return jnp.where((places[0] >= 0)[..., None, None], result, jnp.nan).astype(like.dtype)


def _forward(query, key, value, bias, *arrays, **call):
    scores, own, _ = _scores(query, key, bias, arrays[:2], arrays[2:4], **call)
    sums = jax.nn.logsumexp(scores, axis=-1)
    mixed = jnp.einsum("bhqk,bkhw->bqhw", jnp.exp(scores - sums[..., None]), _for_each_head(value, query))
    sequences = arrays[0].size or len(query)
    stored = jnp.full((sequences, query.shape[2], query.shape[1]), jnp.nan)
    stored = stored.at[jnp.where(own[0] < 0, sequences, own[0]), :, own[1]].set(
        sums.swapaxes(1, 2), mode="drop"
    )
    return [_written(mixed, own, query), stored][: 1 + call["is_training"]]


def _backward(query, key, value, bias, *arrays, key_factor=1, **call):
    stored, mixed, cotangent = (array.astype("f4") for array in arrays[6:9])
    scores, own, seen = _scores(query, key, bias, arrays[:2], arrays[2:4], **call)
    sums = stored[own[0], :, own[1]].swapaxes(1, 2)
    # As in cuDNN, what is masked is multiplied by zero, so a NaN in any operand spreads.
    weights = jnp.where(scores > -jnp.inf, jnp.exp(scores - sums[..., None]), 0)
    by_weights = jnp.einsum("bqhw,bkhw->bhqk", cotangent, _for_each_head(value, query))
    by_scores = (
        call["scale"] * weights * (by_weights - jnp.einsum("bqhw,bqhw->bhq", cotangent, mixed)[..., None])
    )

    def for_keys(left, right):
        each_head = jnp.einsum("bhqk,bqhw->bkhw", left, right.astype("f4"))
        return _written(each_head.reshape(*key.shape[:3], -1, key.shape[3]).sum(3), seen, key)

    by_query = jnp.einsum("bhqk,bkhw->bqhw", by_scores, _for_each_head(key, query))
    return [
        _written(by_query, own, query),
        for_keys(by_scores * key_factor, query),
        for_keys(weights, cotangent),
    ]
