"""SmolLM3: Llama's block, with no rotary positions in some layers."""

from pydantic import Field

from meshwright.families import (
    MLP,
    Architecture,
    Config,
    Family,
    HuggingFace,
    Norm,
    Sublayer,
    layers_of_type,
    read_rope,
    refuse,
    write_rope,
)
from meshwright.schema.fields import Integer, ListedLayers, Positive


class SmolLM3(Family):
    layers: ListedLayers = 4
    tie_embeddings: bool = True
    rope_theta: Positive = 2e6
    norm_epsilon: Positive = 1e-6
    layers_without_rope: tuple[Integer, ...] = Field(
        default_factory=lambda x: tuple(range(3, x["layers"], 4))
    )
    """The layers, from 0, that have no rotary positions. Only they get a window. Default: each fourth."""

    optional_keys = ("attention_bias", "mlp_bias", "sliding_window", "rope_theta", "rope_scaling")
    shape_keys = (*Family.shape_keys, "layers_without_rope")
    hugging_face = HuggingFace(
        "smollm3",
        "SmolLM3ForCausalLM",
        defaults={"num_key_value_heads": 4, "max_position_embeddings": 32768, "no_rope_layer_interval": 4},
    )

    def architecture(self) -> Architecture:
        norm = Norm(self.norm_epsilon)
        mlp = Sublayer("mlp", MLP(self.mlp_width, bias=self.mlp_bias), norm)
        rotated = (Sublayer("attention", self.attention(window=None), norm), mlp)
        unrotated = (Sublayer("attention", self.attention(rotary=None), norm), mlp)
        listed = set(self.layers_without_rope)
        blocks = tuple(unrotated if layer in listed else rotated for layer in range(self.layers))
        return Architecture(self, blocks, norm)

    def check(self) -> None:
        self.check_layers("layers_without_rope")

    @classmethod
    def from_hf(cls, config: Config) -> Config:
        layers = config["num_hidden_layers"]
        if (has_rope := config.get("no_rope_layers")) is None:  # Despite its name, it has 1 for rope.
            if not isinstance(every := config["no_rope_layer_interval"], int) or every < 1:
                refuse("no_rope_layer_interval", every)
            has_rope = [(layer + 1) % every for layer in range(layers)]
        if not isinstance(has_rope, list) or len(has_rope) < layers:
            refuse("no_rope_layers", has_rope, "Use 0 or 1 for each layer.")
        listed = [layer for layer in range(layers) if not has_rope[layer]]
        sliding = layers_of_type(config, "sliding_attention", "full_attention")
        if sliding and sliding != listed:
            refuse(
                "layer_types", config["layer_types"], "The layers without rope must have the window, or none."
            )
        slides = config.get("use_sliding_window") if sliding is None else sliding
        window = config.get("sliding_window") if slides else None
        return read_rope(config) | {"layers_without_rope": listed, "sliding_window": window}

    def to_hf(self) -> Config:
        return write_rope(self.rope_theta, self.rope_scaling) | {
            "no_rope_layers": [int(layer not in self.layers_without_rope) for layer in range(self.layers)],
            "use_sliding_window": bool(self.sliding_window),
        }
