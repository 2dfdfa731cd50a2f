"""Llama: RMSNorm, rotary positions, grouped-query attention and SwiGLU.

The attribute names here are the names of the arrays in checkpoints.
"""

import jax
import numpy as np
from flax import nnx

from meshwright import ops
from meshwright.data import Batch
from meshwright.models.initializers import Initializer
from meshwright.spec.model import ModelSpec


class Attention(nnx.Module):
    def __init__(self, spec: ModelSpec, init: Initializer) -> None:
        width, head = spec.width, spec.head_width
        self.query = init.normal("query", embed=width, heads=spec.heads, head=head)
        self.key = init.normal("key", embed=width, kv_heads=spec.kv_heads, head=head)
        self.value = init.normal("value", embed=width, kv_heads=spec.kv_heads, head=head)
        self.output = init.normal("output", _residual_scale(spec), heads=spec.heads, head=head, embed=width)

    def __call__(self, x: jax.Array, rotation: ops.Rotation, segment_ids: jax.Array) -> jax.Array:
        query = ops.rotate(ops.contract(x, self.query), rotation)
        key = ops.rotate(ops.contract(x, self.key), rotation)
        value = ops.contract(x, self.value)
        return ops.contract(ops.attend(query, key, value, segment_ids), self.output, inputs=2)


class Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec, init: Initializer) -> None:
        self.gate = init.normal("gate", embed=spec.width, mlp=spec.mlp_width)
        self.up = init.normal("up", embed=spec.width, mlp=spec.mlp_width)
        self.down = init.normal("down", _residual_scale(spec), mlp=spec.mlp_width, embed=spec.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.contract(jax.nn.silu(ops.contract(x, self.gate)) * ops.contract(x, self.up), self.down)


class Block(nnx.Module):
    def __init__(self, spec: ModelSpec, init: Initializer) -> None:
        self.epsilon = spec.norm_epsilon
        self.attention_norm = init.ones(spec.width)
        self.attention = Attention(spec, init.part("attention"))
        self.mlp_norm = init.ones(spec.width)
        self.mlp = Mlp(spec, init.part("mlp"))

    def __call__(self, x: jax.Array, rotation: ops.Rotation, segment_ids: jax.Array) -> jax.Array:
        x += self.attention(ops.rms_norm(x, self.attention_norm, self.epsilon), rotation, segment_ids)
        return x + self.mlp(ops.rms_norm(x, self.mlp_norm, self.epsilon))


class Llama(nnx.Module):
    def __init__(self, spec: ModelSpec, init: Initializer) -> None:
        self.spec = spec
        self.embedding = init.normal("embedding", vocab=spec.vocab_size, embed=spec.width)
        self.layers = Block(spec, init.part("layers", stacked=spec.layers))
        self.final_norm = init.ones(spec.width)
        if not spec.tie_embeddings:
            self.unembedding = init.normal("unembedding", vocab=spec.vocab_size, embed=spec.width)

    def __call__(self, batch: Batch) -> jax.Array:
        """The last hidden states, `[batch, sequence, embed]`."""
        rotation = ops.rotation(batch.positions, rotary_frequencies(self.spec))
        x = ops.embed(batch.tokens, self.embedding)
        x = ops.apply_stack(lambda block, x: block(x, rotation, batch.segment_ids), self.layers, x)
        return ops.rms_norm(x, self.final_norm, self.spec.norm_epsilon)

    def loss(self, batch: Batch) -> jax.Array:
        """The sum of the tokens' weighted losses."""
        table = self.embedding if self.spec.tie_embeddings else self.unembedding
        return ops.cross_entropy(self(batch), table, batch.targets, batch.weights)


def rotary_frequencies(spec: ModelSpec) -> np.ndarray:
    """Radians a position, for each pair of features."""
    frequencies = spec.rope_theta ** -(np.arange(0, spec.head_width, 2) / spec.head_width)
    if (scaling := spec.rope_scaling) is None:
        return frequencies
    turns = scaling.original_length * frequencies / (2 * np.pi)
    bounds = [scaling.low_frequency_factor, scaling.high_frequency_factor]
    return frequencies * np.interp(turns, bounds, [1 / scaling.factor, 1])


def _residual_scale(spec: ModelSpec) -> float:
    """Keeps the residual stream's variance the same at any depth."""
    return (2 * spec.layers) ** -0.5
