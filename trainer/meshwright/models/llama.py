"""Llama: RMSNorm, rotary positions, grouped-query attention and SwiGLU.

Mistral adds a sliding window, Qwen2 biases, and Qwen3 norms on queries and keys. The attribute names here are
the names of the arrays in checkpoints.
"""

import jax
import numpy as np
from flax import nnx

from meshwright import ops
from meshwright.models.decoder import Attend, Decoder, Drop
from meshwright.models.initializers import Initializer
from meshwright.models.projections import Projections
from meshwright.spec.model import ModelSpec


class Block(nnx.Module):
    def __init__(self, spec: ModelSpec, init: Initializer) -> None:
        self.epsilon = spec.norm_epsilon
        self.attention_norm = init.ones(spec.width)
        self.attention = Projections(spec, init, "attention")
        self.mlp_norm = init.ones(spec.width)
        self.mlp = Projections(spec, init, "mlp")

    def __call__(self, x: jax.Array, rotation: ops.Rotation, attend: Attend, drop: Drop) -> jax.Array:
        attention, mlp = self.attention, self.mlp
        h = ops.join_sequence(ops.rms_norm(x, self.attention_norm, self.epsilon))
        query, key = (ops.rotate(attention(name, h), rotation) for name in ("query", "key"))
        x += drop(attention("output", attend(query, key, attention("value", h))), 0)
        h = ops.join_sequence(ops.rms_norm(x, self.mlp_norm, self.epsilon))
        h = ops.activate(lambda gate, up: jax.nn.silu(gate) * up, mlp("gate", h), mlp("up", h))
        return x + drop(mlp("down", h), 1)


class Llama(Decoder):
    def __init__(self, spec: ModelSpec, init: Initializer) -> None:
        self.spec = spec
        self.embedding = init.normal("embedding", vocab=spec.vocab_size, embed=spec.width)
        self.layers = Block(spec, init.part("layers", stacked=spec.layers))
        self.final_norm = init.ones(spec.width)
        if not spec.tie_embeddings:
            self.unembedding = init.normal("unembedding", vocab=spec.vocab_size, embed=spec.width)

    def enter(self, tokens: jax.Array, positions: jax.Array, drop: Drop) -> tuple[jax.Array, ops.Rotation]:
        amplitude = self.spec.rope_scaling.amplitude if self.spec.rope_scaling else 1.0
        rotation = ops.rotation(positions, rotary_frequencies(self.spec), amplitude)
        return ops.split_sequence(ops.embed(tokens, self.embedding)), rotation

    def leave(self, x: jax.Array) -> jax.Array:
        return ops.rms_norm(x, self.final_norm, self.spec.norm_epsilon)


def rotary_frequencies(spec: ModelSpec) -> np.ndarray:
    """Radians a position, for each pair of features."""
    pairs = np.arange(spec.head_width // 2)
    frequencies = spec.rope_theta ** -(pairs / len(pairs))
    if (scaling := spec.rope_scaling) is None:
        return frequencies
    turns = scaling.original_length * frequencies / (2 * np.pi)
    bounds = np.array([scaling.low_frequency_factor, scaling.high_frequency_factor])
    if scaling.kind == "llama3":
        return frequencies * np.interp(turns, bounds, [1 / scaling.factor, 1])
    if scaling.kind == "linear":
        return frequencies / scaling.factor
    # YaRN blends by the pair's number, between the pairs that turn as often as the bounds say.
    last, first = len(pairs) * np.log(turns[0] / bounds) / np.log(spec.rope_theta)
    first, last = max(np.floor(first), 0), min(np.ceil(last), spec.head_width - 1)
    stretched = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    return frequencies * (1 - stretched + stretched / scaling.factor)
