"""LFM2, a family outside the package. Most of its blocks mix tokens with a short gated convolution."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from meshwright.families import (
    KEYS,
    MLP,
    TENSORS,
    Architecture,
    Config,
    Family,
    HuggingFace,
    Norm,
    Parameter,
    Part,
    Sublayer,
    layers_of_type,
    projection,
    read_rope,
    write_rope,
)
from meshwright.layers import Context, Layer


@dataclass(frozen=True)
class Convolution(Part):
    layer = "lfm2:ConvolutionLayer"

    channels: int
    taps: int

    def parameters(self, width: int) -> Iterator[Parameter]:
        # Each channel is convolved alone, so the mesh may split the channels as it does an MLP's.
        embed, channels = {"embed": width}, {"mlp": self.channels}
        for name in ("input_gate", "output_gate", "input"):
            yield from projection(name, embed, channels)
        yield Parameter("kernel", channels, {"group": 1, "taps": self.taps}, scale=20)
        yield from projection("output", channels, embed, is_output=True)

    def flops(self, seen: object) -> int:
        return 2 * self.channels * self.taps


class ConvolutionLayer(Layer):
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        taps, length = self.part.taps, x.shape[1]
        gated = self.project("input_gate", x) * self.project("input", x)
        if context.state is None:
            history = jnp.pad(gated, ((0, 0), (taps - 1, 0), (0, 0)))
        else:
            history = jnp.concatenate([context.state, gated], axis=1)
            context.state = history[:, length:]
        kernel, mixed = self.weight("kernel", x)[:, 0], jnp.zeros_like(gated)
        for tap in range(taps):
            # A row holds several documents, and no tap may reach into the one before.
            is_inside = context.positions[:, :, None] >= taps - 1 - tap
            mixed += jnp.where(is_inside, history[:, tap : tap + length], 0) * kernel[:, tap]
        return self.project("output", self.project("output_gate", x) * mixed)

    def empty_state(self, rows: int, length: int) -> jax.Array:
        return jnp.zeros((rows, self.part.taps - 1, self.part.channels))


class Lfm2(Family):
    tie_embeddings: bool = True
    rope_theta: float = 1e6
    taps: int = 3
    """How many tokens a convolution sees."""
    attention_layers: tuple[int, ...] = ()
    """The layers, from 0, that have attention in place of a convolution."""

    shape_keys = (*Family.shape_keys, "taps", "attention_layers")
    hugging_face = HuggingFace(
        "lfm2",
        "Lfm2ForCausalLM",
        keys=KEYS | {"norm_epsilon": "norm_eps", "taps": "conv_L_cache"},
        defaults={"intermediate_size": 12288, "num_key_value_heads": 8},
        fixed={"conv_bias": (False,)},
        tensors=TENSORS
        | {
            "attention_norm": "operator_norm.weight",
            "attention.query_norm": "self_attn.q_layernorm.weight",
            "attention.key_norm": "self_attn.k_layernorm.weight",
            "attention.output": "self_attn.out_proj.weight",
            "convolution_norm": "operator_norm.weight",
            "convolution.input_gate": "conv.in_proj.weight",
            "convolution.output_gate": "conv.in_proj.weight",
            "convolution.input": "conv.in_proj.weight",
            "convolution.kernel": "conv.conv.weight",
            "convolution.output": "conv.out_proj.weight",
            "mlp_norm": "ffn_norm.weight",
            "mlp.gate": "feed_forward.w1.weight",
            "mlp.up": "feed_forward.w3.weight",
            "mlp.down": "feed_forward.w2.weight",
            "final_norm": "model.embedding_norm.weight",
        },
    )

    def architecture(self) -> Architecture:
        norm = Norm(self.norm_epsilon)
        mlp = Sublayer("mlp", MLP(self.mlp_width), norm)
        attends = (Sublayer("attention", self.attention(norm=norm), norm), mlp)
        convolves = (Sublayer("convolution", Convolution(self.width, self.taps), norm), mlp)
        blocks = [attends if layer in self.attention_layers else convolves for layer in range(self.layers)]
        return Architecture(self, blocks, norm)

    def check(self) -> None:
        self.check_layers("attention_layers")

    @classmethod
    def from_hf(cls, config: Config) -> Config:
        if (listed := layers_of_type(config, "full_attention", "conv")) is None:
            listed = config.get("full_attn_idxs", list(range(config["num_hidden_layers"])))
        width = config.get("block_ff_dim", config["intermediate_size"])
        if config.get("block_auto_adjust_ff_dim", True):
            width = int(2 * width / 3)
            if (multiplier := config.get("block_ffn_dim_multiplier", 1)) is not None:
                width = int(multiplier * width)
                width += -width % config.get("block_multiple_of", 256)
        tied = config.get("tie_embedding", config.get("tie_word_embeddings"))
        return read_rope(config) | {"attention_layers": listed, "mlp_width": width, "tie_embeddings": tied}

    def to_hf(self) -> Config:
        own = {"full_attn_idxs": self.attention_layers, "block_auto_adjust_ff_dim": False}
        return write_rope(self.rope_theta, self.rope_scaling) | own
