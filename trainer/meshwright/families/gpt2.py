"""GPT-2: LayerNorm, learnt positions, biases and GELU."""

from typing import ClassVar

from pydantic import Field

from meshwright.families import MLP, Architecture, Family, HuggingFace, Norm, Sublayer
from meshwright.families.hugging_face import Config
from meshwright.schema.errors import InputError
from meshwright.schema.fields import Size


class Gpt2(Family):
    mlp_width: Size = Field(default_factory=lambda model: 4 * model["width"])
    """Default: 4 times `width`."""
    tie_embeddings: bool = True
    max_length: Size = 1024

    optional_keys = ()
    shape_keys = (*Family.shape_keys, "max_length")
    presets: ClassVar = {"gpt2-124m": {"layers": 12, "width": 768, "heads": 12, "vocab_size": 50257}}
    hugging_face = HuggingFace(
        "gpt2",
        "GPT2LMHeadModel",
        keys={
            "layers": "n_layer",
            "width": "n_embd",
            "heads": "n_head",
            "mlp_width": "n_inner",
            "vocab_size": "vocab_size",
            "tie_embeddings": "tie_word_embeddings",
            "max_length": "n_positions",
            "norm_epsilon": "layer_norm_epsilon",
        },
        defaults={"n_layer": 12, "n_embd": 768, "n_head": 12, "n_inner": None, "vocab_size": 50257},
        fixed={
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
        tensors={
            "embedding": "transformer.wte.weight",
            "positions": "transformer.wpe.weight",
            "attention_norm": "ln_1.weight",
            **dict.fromkeys(("attention.query", "attention.key", "attention.value"), "attn.c_attn.weight"),
            "attention.output": "attn.c_proj.weight",
            "mlp_norm": "ln_2.weight",
            "mlp.up": "mlp.c_fc.weight",
            "mlp.down": "mlp.c_proj.weight",
            "final_norm": "transformer.ln_f.weight",
            "unembedding": "lm_head.weight",
        },
        layer_prefix="transformer.h.{}.",
        transposed=False,
    )

    def architecture(self) -> Architecture:
        norm, mlp = Norm(self.norm_epsilon, centred=True), MLP(self.mlp_width, "gelu", gated=False, bias=True)
        attention = self.attention(rotary=None, bias=True)
        block = (Sublayer("attention", attention, norm), Sublayer("mlp", mlp, norm))
        return Architecture(self, (block,), norm, learns_positions=True)

    def check(self) -> None:
        if (self.kv_heads, self.heads * self.head_width) != (self.heads, self.width):
            raise InputError(
                "model.heads: in gpt2 the heads divide model.width, and each has its own keys. Leave out "
                "model.kv_heads and model.head_width."
            )

    @classmethod
    def from_hf(cls, config: Config) -> Config:
        return {}

    def to_hf(self) -> Config:
        return {"attn_pdrop": 0.0, "embd_pdrop": self.dropout, "resid_pdrop": self.dropout}
