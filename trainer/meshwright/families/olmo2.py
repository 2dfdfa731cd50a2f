"""OLMo 2: each part's norm comes after it, and queries and keys have norms that span all heads."""

from meshwright.families import MLP, TENSORS, Architecture, Family, HuggingFace, Norm, Sublayer


class Olmo2(Family):
    optional_keys = ("attention_bias", "rope_theta", "rope_scaling")
    hugging_face = HuggingFace(
        "olmo2",
        "Olmo2ForCausalLM",
        defaults={"max_position_embeddings": 2048},
        tensors=TENSORS
        | {
            "attention_output_norm": "post_attention_layernorm.weight",
            "mlp_output_norm": "post_feedforward_layernorm.weight",
        },
    )

    def architecture(self) -> Architecture:
        norm, mlp = Norm(self.norm_epsilon), MLP(self.mlp_width)
        attention = self.attention(norm=norm, norm_spans_heads=True)
        block = (Sublayer("attention", attention, after=norm), Sublayer("mlp", mlp, after=norm))
        return Architecture(self, (block,), norm)
