"""GPT-2: LayerNorm, learnt positions, biases and GELU.

The attribute names here are the names of the arrays in checkpoints.
"""

import jax
from flax import nnx

from meshwright import ops
from meshwright.models.decoder import Attend, Decoder, Drop
from meshwright.models.initializers import Initializer
from meshwright.models.projections import Projections
from meshwright.spec.model import ModelSpec


class Block(nnx.Module):
    def __init__(self, spec: ModelSpec, init: Initializer) -> None:
        self.epsilon = spec.norm_epsilon
        self.attention_norm, self.attention_norm_bias = init.ones(spec.width), init.zeros(norm=spec.width)
        self.attention = Projections(spec, init, "attention")
        self.mlp_norm, self.mlp_norm_bias = init.ones(spec.width), init.zeros(norm=spec.width)
        self.mlp = Projections(spec, init, "mlp")

    def __call__(self, x: jax.Array, _: None, attend: Attend, drop: Drop) -> jax.Array:
        attention, mlp = self.attention, self.mlp
        h = ops.join_sequence(ops.layer_norm(x, self.attention_norm, self.attention_norm_bias, self.epsilon))
        x += drop(attention("output", attend(*(attention(name, h) for name in ("query", "key", "value")))), 0)
        h = ops.join_sequence(ops.layer_norm(x, self.mlp_norm, self.mlp_norm_bias, self.epsilon))
        return x + drop(mlp("down", ops.activate(jax.nn.gelu, mlp("up", h))), 1)


class Gpt2(Decoder):
    def __init__(self, spec: ModelSpec, init: Initializer) -> None:
        assert spec.max_length is not None
        self.spec = spec
        self.embedding = init.normal("embedding", vocab=spec.vocab_size, embed=spec.width)
        self.positions = init.normal("positions", sequence=spec.max_length, embed=spec.width)
        self.layers = Block(spec, init.part("layers", stacked=spec.layers))
        self.final_norm, self.final_norm_bias = init.ones(spec.width), init.zeros(norm=spec.width)
        if not spec.tie_embeddings:
            self.unembedding = init.normal("unembedding", vocab=spec.vocab_size, embed=spec.width)

    def enter(self, tokens: jax.Array, positions: jax.Array, drop: Drop) -> tuple[jax.Array, None]:
        x = ops.embed(tokens, self.embedding) + ops.embed(positions, self.positions)
        return drop(ops.split_sequence(x), 0), None

    def leave(self, x: jax.Array) -> jax.Array:
        return ops.layer_norm(x, self.final_norm, self.final_norm_bias, self.spec.norm_epsilon)
