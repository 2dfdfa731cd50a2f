"""The `model` section."""

from typing import Any, Literal

from pydantic import Field, model_validator

from meshwright.spec.fields import Positive, Section, Size
from meshwright.spec.presets import PRESETS


class RopeScaling(Section):
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: Positive
    """How much slower the slowest frequencies turn."""
    low_frequency_factor: Positive = 1.0
    """Waves that turn fewer times than this in `original_length` are stretched in full."""
    high_frequency_factor: Positive = 4.0
    """Waves that turn more times than this in `original_length` are left alone."""
    original_length: Size = 8192
    """The context length before stretching."""


class ModelSpec(Section):
    """The architecture."""

    preset: Literal["llama3.2-1b", "llama3.1-8b", "llama3.1-70b"] | None = None
    """A published architecture. Keys beside it override it."""
    family: Literal["llama"] = "llama"
    """RMSNorm, rotary positions, grouped-query attention and SwiGLU."""
    layers: Size = 4
    """Transformer blocks."""
    width: Size = 128
    """The size of the residual stream."""
    heads: Size = 4
    """Query heads."""
    kv_heads: Size = Field(default_factory=lambda model: model["heads"])
    """Key and value heads. Default: `heads`."""
    head_width: Size = Field(default_factory=lambda model: model["width"] // model["heads"])
    """The size of a head. Default: `width / heads`."""
    mlp_width: Size = Field(default_factory=lambda model: -(-model["width"] // 12) * 32)
    """The MLP's inner size. Default: 8/3 of `width`, rounded up to a multiple of 32."""
    vocab_size: Size = 256
    """Rows of the embedding table."""
    tie_embeddings: bool = False
    """Whether the output layer uses the embedding table."""
    rope_theta: Positive = 10000.0
    """The base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Llama 3's scaling of the rotary frequencies."""
    norm_epsilon: Positive = 1e-5
    """Added to the mean square in RMSNorm."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("preset"), str):
            return values
        filled = dict(values)
        for key, value in PRESETS.get(values["preset"], {}).items():
            if filled.get(key) is None:
                filled[key] = value
            elif isinstance(value, dict) and isinstance(filled[key], dict):
                filled[key] = value | filled[key]
        return filled

    @property
    def layer_weights(self) -> int:
        """The number of weights in one block's matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_width
        return self.width * (attention + 3 * self.mlp_width)

    @property
    def parameter_count(self) -> int:
        tables = (1 if self.tie_embeddings else 2) * self.vocab_size * self.width
        return tables + self.layers * (self.layer_weights + 2 * self.width) + self.width

    def flops_per_token(self, sequence_length: int) -> float:
        """Forward and backward. Attention counts its causal half, and rematerialization does not count."""
        matrices = self.layers * self.layer_weights + self.vocab_size * self.width
        return 6.0 * (matrices + self.layers * self.heads * self.head_width * sequence_length)
