"""Gemma 3's text model. Most layers attend within a window, and each part has a norm on both sides."""

from pydantic import Field

from meshwright.families import (
    KEYS,
    MLP,
    TENSORS,
    Architecture,
    Block,
    Config,
    Family,
    HuggingFace,
    Norm,
    Rotary,
    Sublayer,
    layers_of_type,
    read_rope,
    refuse,
    write_rope,
)
from meshwright.schema.fields import Integer, ListedLayers, Positive, Size


class Gemma3(Family):
    layers: ListedLayers = 4
    tie_embeddings: bool = True
    sliding_window: Size = 1024
    rope_theta: Positive = 1e6
    norm_epsilon: Positive = 1e-6
    global_layers: tuple[Integer, ...] = Field(default_factory=lambda x: tuple(range(5, x["layers"], 6)))
    """The layers, from 0, with no window, that use `rope_theta` and `rope_scaling`. Default: each sixth."""
    local_rope_theta: Positive = 1e4
    """The base of the rotary frequencies in the other layers."""
    query_width: Size = Field(default_factory=lambda model: model["head_width"])
    """Attention's scores are divided by its square root. Default: `head_width`."""

    optional_keys = ("attention_bias", "sliding_window", "rope_theta", "rope_scaling")
    shape_keys = (*Family.shape_keys, "global_layers")
    hugging_face = HuggingFace(
        "gemma3_text",
        "Gemma3ForCausalLM",
        keys=KEYS | {"query_width": "query_pre_attn_scalar"},
        defaults={
            "num_hidden_layers": 26,
            "hidden_size": 2304,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "intermediate_size": 9216,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "query_pre_attn_scalar": 256,
        },
        fixed={
            "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
            "attn_logit_softcapping": (None,),
            "final_logit_softcapping": (None,),
            "use_bidirectional_attention": (False,),
        },
        tensors=TENSORS
        | {
            "attention_output_norm": "post_attention_layernorm.weight",
            "mlp_norm": "pre_feedforward_layernorm.weight",
            "mlp_output_norm": "post_feedforward_layernorm.weight",
        },
        multimodal=("gemma3", "Gemma3ForConditionalGeneration"),
    )

    def architecture(self) -> Architecture:
        norm = Norm(self.norm_epsilon, offset=1)
        scale, mlp = (self.head_width / self.query_width) ** 0.5, MLP(self.mlp_width, "gelu")

        def block(**changes: object) -> Block:
            attention = self.attention(norm=norm, query_scale=scale, **changes)
            return Sublayer("attention", attention, norm, norm), Sublayer("mlp", mlp, norm, norm)

        local, full = block(rotary=Rotary(self.head_width, self.local_rope_theta)), block(window=None)
        listed = set(self.global_layers)
        blocks = tuple(full if layer in listed else local for layer in range(self.layers))
        return Architecture(self, blocks, norm, embedding_scale=self.width**0.5)

    def check(self) -> None:
        self.check_layers("global_layers")

    @classmethod
    def from_hf(cls, config: Config) -> Config:
        if (listed := layers_of_type(config, "full_attention", "sliding_attention")) is None:
            if not isinstance(every := config["sliding_window_pattern"], int) or every < 1:
                refuse("sliding_window_pattern", every)
            listed = list(range(every - 1, config["num_hidden_layers"], every))
        ropes = config.get("rope_parameters") or {}
        if not isinstance(ropes, dict) or ropes.keys() - {"full_attention", "sliding_attention"}:
            refuse("rope_parameters", ropes, "Give them for full_attention and for sliding_attention.")
        theta = config.get("rope_local_base_freq")
        local = read_rope({"rope_parameters": ropes.get("sliding_attention"), "rope_theta": theta})
        if "rope_scaling" in local:
            refuse("rope_parameters.sliding_attention", ropes["sliding_attention"])
        full = read_rope(config | {"rope_parameters": ropes.get("full_attention")})
        return full | {"global_layers": listed, "local_rope_theta": local["rope_theta"]}

    def to_hf(self) -> Config:
        kinds = ["full" if layer in self.global_layers else "sliding" for layer in range(self.layers)]
        return write_rope(self.rope_theta, self.rope_scaling) | {
            "rope_local_base_freq": self.local_rope_theta,
            # The first releases of transformers with Gemma 3 read this in place of `layer_types`.
            "sliding_window_pattern": min(self.global_layers, default=self.layers) + 1,
            "layer_types": [f"{kind}_attention" for kind in kinds],
        }
